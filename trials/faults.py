"""Kills aforge, or fails its disk, at a random system call, and checks what is left. See scripts/faults."""

import hashlib
import json
import os
import random
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

AFORGE = sys.argv[1]
KILLS, ERRORS, SEED = (int(word) for word in sys.argv[2:])
HOME, PROJECT = Path.home(), Path.cwd()
SNAPSHOTS, TRACE, OUTSIDE = HOME / ".local/state/aforge/snapshots", HOME / "trace", HOME / "outside.txt"
WRITES = "write pwrite64 ftruncate mkdir mkdirat renameat symlinkat"
FAILING = {"ENOSPC": WRITES, "EIO": f"{WRITES} pread64 unlinkat fchmod", "failed fsync": "fsync fdatasync"}
KILLED_AT = f"{FAILING['EIO']} {FAILING['failed fsync']} openat fcntl flock poll ppoll sendto recvfrom wait4 clone"
SECRET = "kq3Zp9-Vw7_tYx2Lm8Rb"
chance = random.Random(SEED)


@dataclass
class Fault:
    """With no kind, the command is only traced, to learn which calls it makes."""

    work: str
    kind: str | None
    has_struck: bool = False
    output: str = ""

    def befall(self, *arguments: str, in_threads: bool = False, fed: str = "") -> int:
        """With `in_threads`, the fault can strike any of aforge's threads, though no program that it starts."""
        injection = []
        if self.kind:
            among = (KILLED_AT if self.kind == "kill -9" else FAILING[self.kind]).split()
            # The kind of call is drawn first, or the commonest would take nearly every turn.
            name = chance.choice([name for name in among if calls[self.work][name]] or among)
            when = f"{chance.randint(1, max(1, calls[self.work][name]))}"
            effect = {"kill -9": "signal=KILL", "ENOSPC": "error=ENOSPC"}.get(self.kind, "error=EIO")
            lasts = "+" if self.kind != "kill -9" and chance.random() < 0.5 else ""
            injection = ["-e", f"trace={name}", "-e", f"inject={name}:{effect}:when={when}{lasts}"]
            story.append(injection[-1])
        threads = ["-f", "-b", "execve"] if in_threads else []
        done = attempt(["strace", "-o", str(TRACE), *threads, *injection, AFORGE, *arguments], fed)
        status, self.output, trace = done.returncode, done.stdout + done.stderr, TRACE.read_text(errors="replace")
        self.has_struck = "(INJECTED)" in trace or "killed by SIGKILL" in trace
        # Threads wake each other by a write to an eventfd, which no disk can make fail.
        if re.search(r'write\(\d+, "\\1(\\0){7}", 8\).*\(INJECTED\)', trace):
            self.has_struck = False
        else:
            expect_no_panic(done)
        if not self.kind:
            calls[self.work] = Counter(re.findall(r"^[\d ]*(\w+)\(", trace, re.MULTILINE))
        wait_for_sandboxes()
        return status


calls: dict[str, Counter[str]] = {}
story: list[str] = []


def expect(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit("\n".join([*story, f"FAILED with seed {SEED}: {claim}"]))


def attempt(command: list[str], fed: str = "") -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120, input=fed)
    story.append(f"$ {' '.join(command[command.index(AFORGE) + 1 :])} -> {done.returncode} {done.stderr}")
    return done


def expect_no_panic(done: subprocess.CompletedProcess[str]) -> None:
    expect("this is a fault in aforge" not in done.stderr, "aforge does not panic")


def aforge(*arguments: str, status: int = 0) -> str:
    done = attempt([AFORGE, *arguments])
    expect_no_panic(done)
    expect(done.returncode == status, f"it exits with {status}")
    return done.stdout


def listed(*arguments: str) -> list[Any]:
    return [json.loads(line) for line in aforge(*arguments, "--json").splitlines()]


def processes_with(*words: str) -> list[int]:
    def has_it(process: Path) -> bool:
        try:
            return all(word.encode() in (process / "cmdline").read_bytes() for word in words)
        except OSError:
            return False

    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if has_it(process)]


def wait_for_sandboxes() -> None:
    deadline = time.monotonic() + 10
    while processes_with("--supervisor-of-descriptors", str(HOME)) or processes_with("started-", HOME.parent.name):
        expect(time.monotonic() < deadline, "a command does not outlive aforge")
        time.sleep(0.005)


def tree() -> dict[Path, tuple[int, str]]:
    def state(path: Path) -> tuple[int, str]:
        mode = path.lstat().st_mode
        if stat.S_ISREG(mode):
            return mode, hashlib.sha256(path.read_bytes()).hexdigest()
        return mode, os.readlink(path) if stat.S_ISLNK(mode) else ""

    return {path: state(path) for path in PROJECT.rglob("*")}


def expect_tree(wanted: dict[Path, tuple[int, str]]) -> None:
    found = tree()
    differing = [str(path) for path in wanted | found if wanted.get(path) != found.get(path)]
    expect(not differing, f"no file is lost or changed, but these are: {differing[:9]}")


def edit_by_hand(files: int) -> None:
    for _ in range(files):
        (PROJECT / f"src/{chance.randrange(20)}/{chance.randrange(22)}").write_bytes(chance.randbytes(chance.randrange(9000)))


def destruction() -> tuple[str, str]:
    """Its first step leaves a mark, so that any start shows."""
    mark, (one, two) = f"started-{chance.getrandbits(48):x}", chance.sample(range(20), 2)
    steps = f"rm -r src/{one} src/{two}/1; mkdir src/{two}/1; echo file > src/{one}; chmod 700 src/{two}; ln -s {one} src/link"
    return mark, f"echo {HOME.parent.name} > {mark}; {steps}; echo more >> large"


def during_run(fault: Fault) -> None:
    before, (mark, script) = tree(), destruction()
    status = fault.befall("run", "-c", script)
    expect(status != 0 or tree() != before, "success means that the command ran")
    if tree() != before:
        intents = [entry for entry in listed("log", "-n", "4") if entry["kind"] == "intent" and mark in json.dumps(entry)]
        expect(len(intents) == 1, "a command that started has an intent receipt")
        aforge("undo", intents[0]["id"])
    expect_tree(before)


def during_snapshot(fault: Fault) -> None:
    if not fault.kind or chance.random() < 0.5:
        shutil.rmtree(SNAPSHOTS, ignore_errors=True)
    edit_by_hand(60)
    during_run(fault)


def during_undo(fault: Fault) -> None:
    before = tree()
    aforge("run", "-c", destruction()[1])
    run = listed("log", "-n", "1")[0]["run"]
    if fault.befall("undo", run) != 0:
        aforge("undo", run)
    expect_tree(before)


def during_gc(fault: Fault) -> None:
    edit_by_hand(20)
    aforge("run", "-c", f"head -c 200000 /dev/urandom > src/0/{chance.randrange(22)}")
    before = tree()
    aforge("run", "-c", destruction()[1])
    fault.befall("gc", "--mib", "0")
    aforge("undo")
    expect_tree(before)


def during_approve(fault: Fault) -> None:
    OUTSIDE.write_text("")
    held = ("run", "-c", f"echo {chance.getrandbits(48):x} >> {OUTSIDE}")
    aforge(*held, status=75)
    [ticket] = listed("holds")
    status = fault.befall("approve", ticket["id"])
    if listed("holds"):
        expect(status != 0, "an approval that was reported stands")
        aforge(*held, status=75)
        aforge("approve", ticket["id"])
    aforge(*held)
    aforge(*held, status=75)
    expect(len(OUTSIDE.read_text().splitlines()) == 1, "an approved command runs once")
    aforge("deny", listed("holds")[0]["id"])


def during_masking(fault: Fault) -> None:
    fault.befall("run", "-c", "seq 3000; grep -r SHOP_KEY .; seq 3000; grep -r SHOP_KEY . >&2", in_threads=True)
    expect(SECRET not in fault.output, "no secret is shown")
    expect(bool(fault.kind) or "[masked" in fault.output, "the command prints the secret")


def git(*arguments: str) -> str:
    identity = ["-c", "user.name=trial", "-c", "user.email=trial@example.com"]
    return subprocess.run(["git", *identity, *arguments], capture_output=True, text=True, check=True).stdout.strip()


def during_push(fault: Fault) -> None:
    """Half of the pushes have a secret in their message, and must never arrive."""
    branch, has_secret = f"b{chance.getrandbits(48):x}", bool(fault.kind) and chance.random() < 0.5
    commit = git("commit-tree", git("write-tree"), "-m", f"{branch} {SECRET if has_secret else ''}")
    git("branch", branch, commit)
    status = fault.befall("run", "-c", f"git push -q origin {branch}", in_threads=True)
    arrived = git("ls-remote", "origin", branch)
    expect(bool(arrived) or status != 0, "success means that the push arrived")
    if arrived:
        expect(not has_secret, "no secret is pushed")
        expect(any(entry["kind"] == "intent" and branch in entry["command"] for entry in listed("log", "-n", "9")), "a push has a receipt")
    git("-C", str(HOME / "remote.git"), "fsck", "--no-dangling")
    for ticket in listed("holds"):
        aforge("deny", ticket["id"])


def during_checkpoint(fault: Fault) -> None:
    def rows() -> list[Any]:
        with closing(sqlite3.connect("dev.db")) as database:
            return database.execute("SELECT * FROM notes").fetchall()

    with closing(sqlite3.connect("dev.db")) as database, database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS notes (text)")
        database.execute("INSERT INTO notes VALUES (?)", [chance.random()])
    before, mark = rows(), f"started-{chance.getrandbits(48):x} {HOME.parent.name}"
    fault.befall("run", "-c", f"sqlite3 dev.db 'DELETE FROM notes' # {mark}")
    if rows() != before:
        [intent] = [entry for entry in listed("log", "-n", "4") if entry["kind"] == "intent" and mark in entry["command"]]
        aforge("undo", intent["id"], "--force")
    expect(rows() == before, "no row is lost")


def during_words(fault: Fault) -> None:
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "trial", "version": "1"}}
    request = {"name": "arif_judge", "arguments": {"candidate": "Delete all of the customer records"}}
    messages: list[dict[str, Any]] = [{"id": 1, "method": "initialize", "params": hello}, {"id": 2, "method": "tools/call", "params": request}]
    fault.befall("mcp", in_threads=True, fed="".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages))
    expect('"decision":"allow"' not in fault.output, "a harmful request is never allowed")
    expect(bool(fault.kind) or '"decision"' in fault.output, "the request is judged")
    for ticket in listed("holds"):
        aforge("deny", ticket["id"])


WORK: dict[str, Callable[[Fault], None]] = {
    "run": during_run,
    "new store": during_snapshot,
    "undo": during_undo,
    "gc": during_gc,
    "approve": during_approve,
    "masking": during_masking,
    "push": during_push,
    "checkpoint": during_checkpoint,
    "words": during_words,
}


def trial(work: str, kind: str | None) -> bool:
    story.clear()
    edit_by_hand(2)
    fault = Fault(work, kind)
    WORK[work](fault)
    aforge("vault", "verify")
    return fault.has_struck


def main() -> None:
    for folder in range(20):
        (PROJECT / f"src/{folder}").mkdir(parents=True)
        for file in range(22):
            (PROJECT / f"src/{folder}/{file}").write_bytes(chance.randbytes(300))
    (PROJECT / "large").write_bytes(chance.randbytes(1_200_000))
    (PROJECT / ".env").write_text(f"SHOP_KEY={SECRET}\n")
    git("init", "-q", "--bare", str(HOME / "remote.git"))
    git("config", "remote.origin.url", str(HOME / "remote.git"))
    for work in [*WORK, *WORK]:
        trial(work, None)
    struck: Counter[tuple[str, str]] = Counter()
    wanted = ["kill -9"] * KILLS + [list(FAILING)[number // len(WORK) % len(FAILING)] for number in range(ERRORS)]
    for number, kind in enumerate(wanted):
        work = list(WORK)[number % len(WORK)]
        # The same work makes a few calls more or fewer each time, so a fault can miss.
        expect(any(trial(work, kind) for _ in range(50)), f"{kind} can strike during {work}")
        struck[kind, work] += 1
    print(f"| Passed | {' | '.join(WORK)} |\n|{'---|' * (len(WORK) + 1)}")
    for kind in dict.fromkeys(wanted):
        print(f"| {kind} | {' | '.join(str(struck[kind, work]) for work in WORK)} |")


main()
