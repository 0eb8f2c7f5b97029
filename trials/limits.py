"""Gives aforge input just under each stated limit, and far over it. See scripts/limits."""

import json
import os
import subprocess
import sys
from pathlib import Path

from table import HEADING, missed, row

AFORGE, HOME, MIB = sys.argv[1], Path.home(), 2**20
SETTINGS = HOME / ".config/aforge"
MOST_SECONDS, MOST_MIB = 10, 256
CAPS = ["prlimit", f"--cpu={3 * MOST_SECONDS}", f"--data={4096 * MIB}", "timeout", "300"]


def attempt(work: str, awaited: str, *arguments: str, fed: str = "") -> None:
    (HOME / "fed").write_text(fed)
    timed = ["/usr/bin/time", "-f", "%U %S %M", "-o", str(HOME / "used"), *CAPS, AFORGE, *arguments]
    with (HOME / "fed").open() as source:
        said = subprocess.run(timed, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout
    user, system, kib = map(float, (HOME / "used").read_text().split()[-3:])
    is_met = awaited in said and user + system <= MOST_SECONDS and kib <= MOST_MIB * 1024
    answer = "" if awaited in said else f"; it said {said[:200]!r}"
    row(work, f"{user + system:.2f} s, {kib / 1024:.0f} MiB{answer}", f"{MOST_SECONDS} s, {MOST_MIB} MiB", is_met)


def command(work: str, decision: str, script: str) -> None:
    attempt(work, f'"decision":"{decision}"', "check", "--batch", "-", fed=json.dumps({"id": 1, "command": script}))


def with_file(path: Path, text: str, work: str, awaited: str, *arguments: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    attempt(work, awaited, *arguments)
    path.unlink()


def commands() -> None:
    command("A command of 1 MiB", "allow", "echo " + "a" * (MIB - 10))
    command("A command of 7 MiB", "hold", "echo " + "a" * 7 * MIB)
    command("A batch line of 400 MiB", "hold", "a" * 400 * MIB)
    for opening, closing in [("$(echo ", ")"), ("( ", " )"), ("{ ", "; }"), ('"${a:-', '}"'), ("if true; then ", "; fi")]:
        start = "echo " if "$" in opening else ""
        command(f"`{opening.strip()}` 20 deep", "allow", start + opening * 20 + "true" + closing * 20)
        command(f"`{opening.strip()}` 50,000 deep", "hold", start + opening * 50_000 + "true" + closing * 50_000)
    command("9,000 commands", "allow", "true; " * 9000)
    command("150,000 commands", "hold", "true; " * 150_000)
    command("25,000 paths", "allow", "touch " + " ".join(f"f{number}" for number in range(25_000)))
    command("120,000 paths", "hold", "touch " + " ".join(f"f{number}" for number in range(120_000)))
    command("Braces that expand to 2^60 paths", "hold", "rm -rf ~/" + "{a,b}" * 60)
    command("A variable that doubles 60 times", "hold", "a=xx; " + "a=$a$a; " * 60 + "rm -rf ~/$a")
    for program, name, line, under in [("bash", "a.sh", "true " + "a" * 200, MIB), ("python3", "a.py", "x = [1, 2]", MIB // 8)]:
        for size in (under - 300, 300 * MIB):
            text, work = f"{line}\n" * (size // (len(line) + 1)), f"A script for {program} of {size / MIB:.2f} MiB"
            with_file(Path(name), text, work, '"allow"', "check", "--json", "-c", f"{program} {name}")


def calls() -> None:
    for size, awaited in [(7, ""), (400, "32 MiB")]:
        call = {"session_id": "a", "cwd": os.getcwd(), "tool_name": "Write", "tool_input": {"file_path": "a", "content": "a" * size * MIB}}
        attempt(f"A call to a hook of {size} MiB", awaited, "hook", "claude", fed=json.dumps(call))
    attempt("A call to a hook a million deep", "more than the limit", "hook", "claude", fed='{"tool_input":' + "[" * 1_000_000)
    attempt("A task for `chat` of 400 MiB", "1 MiB", "chat", "-m", "main", "-p", "-", fed="a" * 400 * MIB)
    attempt("An MCP message of 400 MiB", "", "mcp", fed="a" * 400 * MIB)


def files() -> None:
    check, settings, rules = ("check", "--json", "-c", "ls"), SETTINGS / "aforge.toml", SETTINGS / "a.cedar"
    patterns = json.dumps([f"tool{number} run *" for number in range(50_000)])
    rule = 'forbid (principal, action == Action::"edit", resource) when {{ {} }};\n'
    with_file(settings, f"[commands]\nhold = {patterns}", "Settings of 1 MiB", '"allow"', *check)
    with_file(settings, "#" * 400 * MIB, "Settings of 400 MiB", "1 MiB", *check)
    with_file(settings, "a = " + "[" * 500_000, "Settings 500,000 deep", '"hold"', *check)
    many = "".join(rule.format(f'resource.path like "{number}/*"') for number in range(10_000))
    with_file(rules, many, "Cedar rules of 1 MiB", '"allow"', *check)
    dense = rule.format("1+" * 3900 + "1 == 1")
    with_file(rules, dense * 36, "Cedar rules of 280,000 terms", '"decision"', *check)
    with_file(rules, dense * 130, "Cedar rules of a million terms", "together are over", *check)
    with_file(rules, rule.format("(" * 60 + "true" + ")" * 60), "Cedar brackets 60 deep", '"allow"', *check)
    with_file(rules, rule.format("(" * 400_000 + "true" + ")" * 400_000), "Cedar brackets 400,000 deep", '"hold"', *check)
    with_file(rules, rule.format("true && " * 100_000 + "true"), "A Cedar rule of 100,000 terms", "split it", *check)
    with_file(rules, rule.format("1+" * 3900 + "1 == 1"), "A Cedar rule of 3,900 terms", '"decision"', *check)
    plan = Path("plan.toml")
    for steps, awaited in [(1000, "s999"), (20_000, "limit of 1000")]:
        text = "".join(f'[[step]]\nname = "s{number}"\nrun = "true"\n' for number in range(steps))
        with_file(plan, text, f"A plan of {steps:,} steps", awaited, "plan", "check", str(plan))
    huge = "a" * 400 * MIB
    with_file(plan, huge, "A plan of 400 MiB", "1 MiB", "plan", "check", str(plan))
    with_file(Path("a.py"), "a" * 200_000, "Code of 200 KB", "100 KiB", "code", "a.py")
    with_file(Path("a.py"), huge, "Code of 400 MiB", "larger than the limit", "code", "a.py")
    with_file(Path("a.txt"), huge, "Memories of 400 MiB", "64 MiB", "memory", "import", "a.txt")
    with_file(Path("a.jsonl"), huge, "An imported line of 400 MiB", "8 MiB", "vault", "import", "--format", "a-forge", "a.jsonl")
    with_file(Path("a.jsonl"), huge, "A ledger's line of 400 MiB", "line 1", "vault", "verify", "a.jsonl")


print(HEADING)
commands()
calls()
files()
sys.exit(bool(missed))
