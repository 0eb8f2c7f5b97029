"""Takes the official MCP client through the verbs and the governed tools, in the current folder.

Usage: mcp_client.py MODE [URL KEY]
"""

import asyncio
import sys
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


def transport():
    if len(sys.argv) == 2:
        return stdio_client(StdioServerParameters(command="aforge", args=["mcp"]))
    url, key = sys.argv[2:]
    return streamable_http_client(url, http_client=httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}))


async def main():
    async with Client(transport(), mode=sys.argv[1]) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert result.structured_content is not None, result
            return result.structured_content

        names = [tool.name for tool in (await client.list_tools()).tools]
        assert "arif_seal" in names and "ticket_status" in names and "apex_soul" not in names, names

        opened = await call("arif_init", intent="make a file")
        session = {name: opened[name] for name in ("session_id", "session_token")}
        command, made = "echo one >> made.txt", Path("made.txt")
        judged = await call("arif_judge", candidate=command, **session)
        assert judged["verdict"] == judged["effective_verdict"] == "SEAL" and not made.exists(), judged
        granted = {"judge_state_hash": judged["judge_state_hash"], **session}

        other = await call("arif_forge", manifest="echo two >> made.txt", **granted)
        assert other["verdict"] != "SEAL" and not made.exists(), other
        forged = await call("arif_forge", manifest=command, **granted)
        assert forged["result"]["exit_code"] == 0 and made.read_text() == "one\n", forged
        again = await call("arif_forge", manifest=command, **granted)
        assert again["verdict"] != "SEAL" and made.read_text() == "one\n", again
        sealed = await call("arif_seal", payload="made a file", **granted)
        assert sealed["ledger_size"] > 3 and sealed["entry_id"], sealed

        labels = {"reversibility_level": "reversible", "blast_radius": "low", "action_tier": "standard"}
        void = await call("arif_judge", candidate="rm -rf /", **labels, **session)
        assert void["verdict"] == "VOID" and void["judge_state_hash"] is None, void

        await call("undo", run_id=forged["vault_entry_id"])
        assert not made.exists()


asyncio.run(main())
