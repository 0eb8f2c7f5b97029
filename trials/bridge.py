"""The measurements behind scripts/bench-bridge."""

import asyncio
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

AFORGE, PEERS, *WANTED = sys.argv[1:]
HERE = Path(__file__).parent
FIXTURES = HERE.parent / "crates/cli/tests/cli/peers"
NOWHERE = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
ROWS, ROUNDS, CALLS_A_ROUND, DISCOVERIES = (1, 50), 10, 100, 9
missed: list[str] = []


def node(package: str, *arguments: str) -> list[str]:
    return ["node", f"{PEERS}/node_modules/@modelcontextprotocol/server-{package}/dist/index.js", *arguments]


SQLITE = ["python", str(FIXTURES / "sqlite_server.py"), "shop.db"]
THREE = {"filesystem": node("filesystem", "."), "everything": node("everything"), "sqlite": SQLITE}
FIVE = {**THREE, "git": ["mcp-server-git"], "github": node("github")}
NINE = {
    **FIVE,
    "memory": node("memory"),
    "thinking": node("sequential-thinking"),
    "time": ["mcp-server-time"],
    "fetch": ["mcp-server-fetch"],
}


def row(work: str, measured: str, target: str = "", is_met: bool = True) -> None:
    print(f"| {work} | {measured} | {target} | {target and ('met' if is_met else 'MISSED')} |", flush=True)
    missed.extend([] if is_met else [work])


def configure(commands: dict[str, list[str]], more: str = "") -> None:
    settings = Path.home() / ".config/aforge/aforge.toml"
    settings.parent.mkdir(parents=True, exist_ok=True)
    tables = (f"[servers.{name}]\ncommand = '{first}'\nargs = {json.dumps(rest)}\n" for name, (first, *rest) in commands.items())
    settings.write_text("".join(tables) + more)


@asynccontextmanager
async def started(words: list[str]) -> AsyncIterator[Client]:
    async with Client(stdio_client(StdioServerParameters(command=words[0], args=words[1:]), errlog=NOWHERE)) as client:
        yield client


def at(url: str, key: str) -> Client:
    web = httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60)
    return Client(streamable_http_client(url, http_client=web))


@contextmanager
def listening(words: list[str]) -> Iterator[tuple[str, int]]:
    """Adds a free port to the command. Gives its MCP address and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*words, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.05)
        try:
            yield f"http://127.0.0.1:{port}/mcp", process.pid
        finally:
            process.terminate()


def aforge(*words: str) -> str:
    return subprocess.run([AFORGE, *words], capture_output=True, text=True, check=True).stdout.strip()


def new_key() -> str:
    return aforge("actors", "add", "bench")


async def compare(way: str, direct: Client, bridged: Client) -> None:
    """The two take turns, so that both meet the same machine."""
    for rows in ROWS:
        times: dict[str, list[float]] = {"read_query": [], "sqlite__read_query": []}
        for _ in range(ROUNDS):
            for client, (tool, taken) in zip((direct, bridged), times.items(), strict=True):
                for _ in range(CALLS_A_ROUND):
                    start = time.perf_counter()
                    result = await client.call_tool(tool, {"query": f"SELECT id FROM orders LIMIT {rows}"})
                    taken.append((time.perf_counter() - start) * 1000)
                    assert len((result.structured_content or {})["result"]) == rows, result
        theirs, ours = map(median, times.values())
        row(f"a call for {rows} of the rows, {way}", f"{ours:.2f} ms beside {theirs:.2f} ms: {ours / theirs:.2f}", "1.5", ours <= 1.5 * theirs)


async def calls() -> None:
    sqlite3.connect("shop.db").executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES " + ", ".join(["(1)"] * max(ROWS)))
    configure({"sqlite": SQLITE})
    async with started(SQLITE) as direct, started([AFORGE, "mcp"]) as bridged:
        await compare("over stdio", direct, bridged)
    with listening(SQLITE) as (url, _):
        configure({}, f"[servers.sqlite]\nurl = '{url}'")
        with listening([AFORGE, "serve", "--port"]) as (ours, _):
            async with at(url, "none") as direct, at(ours, new_key()) as bridged:
                await compare("over HTTP", direct, bridged)
    log = aforge("log", "--json")
    recorded, made = log.count('"command":"sqlite__read_query'), 2 * len(ROWS) * ROUNDS * CALLS_A_ROUND
    row("calls in the ledger", str(recorded), str(made), recorded == made)


async def time_to_list(commands: list[list[str]]) -> tuple[float, int]:
    """Starts them all at once. Gives the seconds until the last has listed its tools, and how many they have."""
    start, all_listed = time.perf_counter(), asyncio.Barrier(len(commands))

    async def one(words: list[str]) -> tuple[float, int]:
        async with started(words) as client:
            tools = [tool for tool in (await client.list_tools()).tools if words[0] != AFORGE or "__" in tool.name]
            taken = time.perf_counter() - start
            await all_listed.wait()
            return taken, len(tools)

    listed = await asyncio.gather(*map(one, commands))
    return max(taken for taken, _ in listed), sum(count for _, count in listed)


async def discovery() -> None:
    configure(FIVE)
    ways = [[[AFORGE, "mcp"]], list(FIVE.values()), *([words] for words in FIVE.values())]
    rounds = [[await time_to_list(commands) for commands in ways] for _ in range(DISCOVERIES)]
    assert all(ours[1] == theirs[1] >= 62 for ours, theirs, *_ in rounds), rounds
    ours, together, *alone = (median(taken for taken, _ in way) for way in zip(*rounds, strict=True))
    work = f"finding five servers' {rounds[0][0][1]} tools, beside the slowest"
    row(f"{work} when all five start at once", f"{ours:.2f} s and {together:.2f} s: {ours / together:.2f}", "1.2", ours <= 1.2 * together)
    row(f"{work} when it starts alone", f"{ours:.2f} s and {max(alone):.2f} s: {ours / max(alone):.2f}", "1.2", ours <= 1.2 * max(alone))

    late = ["sh", "-c", "sleep 2; exec mcp-server-git"]
    configure({**FIVE, "git": late})
    ours, slowest = [median([(await time_to_list([words]))[0] for _ in range(3)]) for words in ([AFORGE, "mcp"], late)]
    row(f"{work} alone, if that waits two seconds first", f"{ours:.2f} s and {slowest:.2f} s: {ours / slowest:.2f}", "1.2", ours <= 1.2 * slowest)


async def routing() -> None:
    cases = [json.loads(line) for line in (HERE / "routing.jsonl").read_text().splitlines()]
    for servers in (THREE, FIVE, NINE):
        configure(servers)
        async with started([AFORGE, "mcp"]) as client:

            async def route(**arguments: str) -> Any:
                return ((await client.call_tool("arif_route", dict(arguments))).structured_content or {})["result"]

            while (await route(mode="status"))["verdict"] != "GREEN":
                await asyncio.sleep(0.5)
            fitting = [case for case in cases if all(tool.split("__")[0] in servers for tool in case["tools"])]
            found = [({one["tool"] for one in (await route(intent=case["request"]))["candidates"]}, set(case["tools"])) for case in fitting]
        hits, declined = [bool(ours & right) for ours, right in found if right], [not ours for ours, right in found if not right]
        share = sum(hits) / len(hits)
        row(f"the right tool in the top three, of {len(servers)} servers'", f"{sum(hits)} of {len(hits)}: {share:.1%}", "90%", share >= 0.9)
        row("no tool given where none fits", f"{sum(declined)} of {len(declined)}")


async def memory() -> None:
    hows = ["malformed", "huge", "endless", "dense", "deep", "chatty", "large"]
    odd = f"command = 'python'\nargs = ['{FIXTURES}/odd_server.py']\nenv.CALLS = '/dev/null'\n"
    for how in hows:
        configure({}, f"[servers.odd]\n{odd}")
        async with AsyncExitStack() as stack:
            url, process = stack.enter_context(listening([AFORGE, "serve", "--port"]))
            result = await (await stack.enter_async_context(at(url, new_key()))).call_tool("odd__get_odd", {"how": how})
            assert result.is_error == (how != "large"), result
            peak = int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
            if result.is_error:
                row(f"peak memory with a reply that is {how}", f"{peak:.0f} MiB", "under 60 MiB", peak < 60)
            else:
                row("peak memory while a reply of 7 MiB is passed on", f"{peak:.0f} MiB")


print("| Work | Measured | Target | |\n|---|---|---|---|")
for measure in (calls, discovery, routing, memory):
    if not WANTED or measure.__name__ in WANTED:
        asyncio.run(measure())
sys.exit(bool(missed))
