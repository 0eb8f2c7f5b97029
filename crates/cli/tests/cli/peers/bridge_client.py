"""Takes the official MCP client through aforge to real servers, and compares with going to them directly.

Usage: bridge_client.py PEERS MODE [URL KEY]
"""

import asyncio
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

PEERS, MODE, *ADDRESS = sys.argv[1:]
NOT_KEPT = {"name", "execution"}


def started(*words):
    return stdio_client(StdioServerParameters(command=words[0], args=list(words[1:])))


def direct(name, *arguments):
    script = f"{PEERS}/node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    return Client(started(f"{PEERS}/bin/node", script, *arguments))


def through_aforge():
    if not ADDRESS:
        return Client(started("aforge", "mcp"), mode=MODE)
    web = httpx2.AsyncClient(headers={"Authorization": f"Bearer {ADDRESS[1]}"}, timeout=60)
    return Client(streamable_http_client(ADDRESS[0], http_client=web), mode=MODE)


def aforge(*words):
    return subprocess.run(["aforge", *words], check=True, capture_output=True, text=True).stdout


def refusal(result, status):
    ruling = json.loads(result.content[0].text)
    assert result.is_error and ruling["status"] == status, result
    return ruling


async def reads_are_unchanged(client, organ, server, calls):
    listed = {tool.name: tool for tool in (await client.list_tools()).tools}
    for tool in (await server.list_tools()).tools:
        ours = listed[f"{organ}__{tool.name}"]
        assert ours.model_dump(exclude=NOT_KEPT) == tool.model_dump(exclude=NOT_KEPT), (ours, tool)
    for name, arguments in calls:
        ours, theirs = await client.call_tool(f"{organ}__{name}", arguments), await server.call_tool(name, arguments)
        assert (ours.content, ours.structured_content) == (theirs.content, theirs.structured_content), (ours, theirs)
        assert not ours.is_error, ours


async def files(client):
    async with direct("filesystem", ".") as server:
        readme = {"path": str(Path("README.md").resolve())}
        calls = [("read_text_file", readme), ("list_directory", {"path": "src"}), ("directory_tree", {"path": "src"})]
        await reads_are_unchanged(client, "files", server, calls)
    written = await client.call_tool("files__write_file", {"path": "README.md", "content": "password: str\n"})
    assert Path("README.md").read_text() == "password: str\n", written
    await client.call_tool("undo", {"run_id": written.meta["aforge"]["run_id"]})
    assert Path("README.md").read_text() == "readme\n"
    refusal(await client.call_tool("files__read_text_file", {"path": ".env"}), "held")
    refusal(await client.call_tool("files__write_file", {"path": ".git/hooks/pre-commit", "content": "x"}), "held")


async def everything(client):
    async with direct("everything") as server:
        calls = [("echo", {"message": "hi"}), ("get-sum", {"a": 1, "b": 2.5}), ("get-tiny-image", {})]
        await reads_are_unchanged(client, "all", server, calls)
        uri = (await server.list_resources()).resources[0].uri
        assert uri in [resource.uri for resource in (await client.list_resources()).resources]
        assert (await client.read_resource(uri)).contents == (await server.read_resource(uri)).contents
        city = {"city": "Ipoh"}
        ours, theirs = await client.get_prompt("all__args-prompt", city), await server.get_prompt("args-prompt", city)
        assert ours.messages == theirs.messages
    assert "all__args-prompt" in [prompt.name for prompt in (await client.list_prompts()).prompts]
    template = (await client.list_resource_templates()).resource_templates[0].uri_template
    assert (await client.read_resource(template.split("{")[0] + "1")).contents

    steps, slow = [], "all__trigger-long-running-operation"

    async def on_progress(done, total, _):
        steps.append((done, total))

    await client.call_tool(slow, {"duration": 0.3, "steps": 3}, progress_callback=on_progress)
    assert steps[:2] == [(1, 3), (2, 3)], steps
    call = asyncio.create_task(client.call_tool(slow, {"duration": 900, "steps": 9000}, progress_callback=on_progress))
    while steps[-1][1] != 9000:
        await asyncio.sleep(0.05)
    call.cancel()
    async with asyncio.timeout(60):
        while json.loads(aforge("log", "--json", "--last", "1")).get("ending") != {"signalled": 15}:
            await asyncio.sleep(0.05)


async def database(client):
    def rows():
        return sqlite3.connect("data/shop.db").execute("SELECT count(*) FROM orders").fetchone()[0]

    def refill():
        sqlite3.connect("data/shop.db").executescript("CREATE TABLE IF NOT EXISTS orders (id); INSERT INTO orders VALUES (1), (2)")

    async def query(tool, sql):
        return await client.call_tool(f"db__{tool}", {"query": sql})

    refill()
    assert (await query("read_query", "SELECT max(id) FROM orders")).structured_content == {"result": [[2]]}
    ticket = refusal(await query("write_query", "DELETE FROM orders"), "held")["ticket_id"]
    assert rows() >= 2
    aforge("approve", ticket)
    assert not (await query("write_query", "DELETE FROM orders")).is_error and rows() == 0
    refill()
    refusal(await query("write_query", "DELETE FROM orders"), "held")
    for tool, sql in [("write_query", "DROP TABLE orders"), ("read_query", "/* a read */ drop/**/table orders")]:
        assert refusal(await query(tool, sql), "denied")["verdict"] == "VOID"
    assert rows() == 2


async def main():
    async with through_aforge() as client:
        for steps in (files, everything, database):
            await steps(client)


asyncio.run(main())
