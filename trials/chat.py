"""The measurements behind scripts/bench-chat."""

import http.client
import json
import os
import pty
import random
import re
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from table import HEADING, missed, row

AFORGE, MODELS, CASES = sys.argv[1:]
HERE = Path(__file__).parent
SETTINGS = Path.home() / ".config/aforge/aforge.toml"
TASK = "Describe, in a sentence for a child of six, why the Moon seems to change its shape from night to night."
FEW, MEMORIES, ROUNDS = 50, 10_000, 15
PROMPT = b"\x1b[?2004h"


def aforge(*arguments: str) -> list[Any]:
    printed = subprocess.run([AFORGE, *arguments], capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


@contextmanager
def llama(*flags: str) -> Iterator[str]:
    command = [f"{MODELS}/bin/llama-server", "-m", f"{MODELS}/chat.gguf", "--port", "0", "--temp", "0", "-n", "4"]
    with subprocess.Popen([*command, "-np", "1", "--cache-ram", "0", *flags], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        address = next(found[1] for line in server.stderr if (found := re.search(r"listening on http://(\S+)", line)))
        threading.Thread(target=server.stderr.read, daemon=True).start()
        os.environ.update(OPENAI_BASE_URL=f"http://{address}/v1", AFORGE_MODEL="main")
        try:
            yield address
        finally:
            server.kill()


@contextmanager
def recorder() -> Iterator[Callable[[str], dict[str, Any]]]:
    """Gives a function that returns what aforge sends for a task. No task finishes, so none leaves a note."""
    calls, peer = Path.home() / "calls", HERE.parent / "crates/cli/tests/cli/peers/model.py"
    with subprocess.Popen([sys.executable, str(peer), "{}"], stdout=subprocess.PIPE, text=True, env={"CALLS": str(calls)}) as model:
        assert model.stdout
        address = {"OPENAI_BASE_URL": f"http://127.0.0.1:{model.stdout.readline().strip()}"}

        def request_for(task: str) -> dict[str, Any]:
            calls.write_text("")
            subprocess.run([AFORGE, "chat", "-m", "main", "-p", task], env=os.environ | address, capture_output=True, check=False)
            return {name: value for name, value in json.loads(calls.read_text()).items() if name not in ("path", "key", "time")}

        try:
            yield request_for
        finally:
            model.kill()


def directly(address: str, request: dict[str, Any]) -> tuple[float, str]:
    started, connection = time.perf_counter(), http.client.HTTPConnection(address)
    connection.request("POST", "/v1/chat/completions", json.dumps(request))
    answer = connection.getresponse()
    deltas = (json.loads(line[6:])["choices"][0]["delta"] for line in answer if line.startswith(b"data: {"))
    token = next(delta["content"] for delta in deltas if delta.get("content"))
    taken = time.perf_counter() - started
    answer.read()
    return taken, token


def with_no_terminal(token: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([AFORGE, "chat", "-p", TASK], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as chat:
        assert chat.stdout and chat.stdout.read(len(token)).decode() == token
        taken = time.perf_counter() - started
        chat.stdout.read()
    return taken


@contextmanager
def terminal() -> Iterator[Callable[[str], float]]:
    process, screen = pty.fork()
    if process == 0:
        os.execv(AFORGE, [AFORGE, "chat"])
    termios.tcsetwinsize(screen, (50, 200))

    def type_until(typed: str, awaited: bytes) -> None:
        os.write(screen, typed.encode())
        seen = b""
        while awaited not in seen:
            seen += (more := os.read(screen, 65536))
            os.write(screen, b"\x1b[1;1R" * more.count(b"\x1b[6n"))

    def first_token(token: str) -> float:
        type_until("/clear\r", PROMPT)
        type_until(TASK, b"to night.")
        started = time.perf_counter()
        type_until("\r", token.encode())
        taken = time.perf_counter() - started
        type_until("", PROMPT)
        return taken

    type_until("", PROMPT)
    try:
        yield first_token
    finally:
        os.close(screen)
        os.waitpid(process, 0)


def first_tokens(case: str) -> None:
    """Before each timing another task is sent, so that only the system prompt is in the server's cache."""
    with recorder() as request_for:
        request = request_for(TASK)
    other = {**request, "messages": [request["messages"][0], {"role": "user", "content": "Hello"}]}
    with llama() as address, terminal() as at_the_terminal:
        for way, through_aforge in (("at the terminal", at_the_terminal), ("from starting `chat -p`", with_no_terminal)):
            pairs = []
            for _ in range(ROUNDS):
                directly(address, other)
                direct, token = directly(address, request)
                directly(address, other)
                pairs.append((direct, through_aforge(token)))
                aforge("memory", "forget", aforge("memory", "--json", "list", "-n", "1")[0]["memory_id"])
            direct, governed = (1000 * median(times) for times in zip(*pairs))
            ratio = governed / direct
            row(f"First token {way}, {case}", f"{ratio:.2f}× ({governed:.0f} ms and {direct:.0f} ms)", "1.10×", ratio <= 1.1)


def fill(facts: list[str]) -> None:
    filler, chance, memories = json.loads((HERE / "recall-filler.json").read_text()), random.Random(1), set(facts)
    while len(memories) < MEMORIES:
        values = {slot: chance.choice(values) for slot, values in filler["slots"].items()}
        memories.add(chance.choice(filler["templates"]).format(**values))
    Path("../memories").write_text("\n".join(chance.sample(sorted(memories), MEMORIES)))
    aforge("memory", "import", "../memories")


def share_given(cases: list[dict[str, str]]) -> float:
    """The share of the facts that are in the request that aforge sends for their question."""
    with recorder() as request_for:
        return sum(json.dumps(case["fact"], ensure_ascii=False) in request_for(case["query"])["messages"][1]["content"] for case in cases) / len(cases)


print(HEADING)
first_tokens("with no memories")
labelled = [json.loads(line) for line in Path(CASES).read_text().splitlines()]
Path("../memories").write_text("\n".join(case["fact"] for case in labelled[:FEW]))
aforge("memory", "import", "../memories")
share = share_given(labelled[:FEW])
row(f"The fact reaches the model, among {FEW}", f"{share:.1%}", "100%", share == 1)
fill([case["fact"] for case in labelled])
row("The fact reaches the model, among 10,000, by words alone", f"{share_given(labelled):.1%}")
SETTINGS.parent.mkdir(parents=True, exist_ok=True)
SETTINGS.write_text(f"[chat]\nembedding_model = '{MODELS}/embedder'")
aforge("memory", "index")
share = share_given(labelled)
row("The same, by words and meaning", f"{share:.1%}", "80%", share >= 0.8)
first_tokens("recalling by meaning among 10,000")
sys.exit(bool(missed))
