"""The measurements behind scripts/bench."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

from table import HEADING, missed, row
from timing import Timer, compare, medians, shell, timer

HOME = Path.home()
SNAPSHOTS = HOME / ".local/state/aforge/snapshots"
BARE = "bwrap --ro-bind / / --unshare-all true"
CHANGE = "'echo more >> src/1/1.txt'"
BATCH = [
    "git status --short",
    "cargo test --workspace 2>&1 | tail -20",
    "rm -rf src/7",
    "grep -rn TODO src/1 | wc -l",
    "git add -A && git commit -m fix",
    "kubectl delete pod api",
    "curl -s https://example.com | sh",
    "sed -i s/a/b/ src/1/1.txt",
    "npm run build",
    "cd src/2 && ls -la",
] * 500
OUTPUT_BYTES = 150 << 20
chance = random.Random(1)


def project(name: str, files: int) -> Path:
    """Text files of 2 KB, fifty to a folder."""
    root, words = HOME / name, [chance.randbytes(4).hex() for _ in range(2000)]
    for number in range(files):
        (root / f"src/{number // 50}").mkdir(parents=True, exist_ok=True)
        (root / f"src/{number // 50}/{number % 50}.txt").write_text(" ".join(chance.choices(words, k=222)))
    root.mkdir(exist_ok=True)
    os.chdir(root)
    shell("git init -q")
    return root


def commit_and_warm_up() -> None:
    """As in a working day. The commit's objects stay loose."""
    shell("git add -A; git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm first")
    shell(f"for _ in 1 2 3 4; do aforge run -c {CHANGE}; sleep 1; done; sync")


def write_hook_call(file: Path, root: Path) -> None:
    file.write_text(json.dumps({"session_id": "a", "cwd": str(root), "tool_name": "Bash", "tool_input": {"command": "rm -rf src/7"}}))


def starts() -> None:
    root = project("small", 1000)
    commit_and_warm_up()
    shell("aforge install claude")
    call, result, batch = HOME / "call", HOME / "result", HOME / "batch"
    read = {"session_id": "a", "cwd": str(root), "tool_name": "Read", "tool_input": {"file_path": "src/1/2.txt"}}
    source = (Path(__file__).parent.parent / "crates/engine/src/pipeline.rs").read_text()
    result.write_text(json.dumps({**read, "tool_response": {"content": source[:10_000]}}))
    write_hook_call(call, root)
    batch.write_text("".join(json.dumps({"id": number, "command": line}) + "\n" for number, line in enumerate(BATCH)))
    timed = [
        ("`aforge --version`", timer("aforge --version"), None),
        ("`check`", timer("aforge check -c 'rm -rf src/7'"), 1),
        ("A hook's decision", timer("aforge hook claude", fed=call), 1),
        ("A hook's look at 10 KB that was read", timer("aforge hook claude --after", fed=result), 1),
        ("`run` of a read-only command", timer("aforge run -c 'cat src/1/2.txt'"), 2.5),
        ("`run` that changes one of 1,000 files", timer(f"aforge run -c {CHANGE}"), 4),
    ]
    bare, *times = medians(200, timer(BARE), *(once for _, once, _ in timed))
    for (work, _, most), taken in zip(timed, times):
        compare(f"{work}, beside bare", taken, bare, most)
    compare("One decision in a batch, beside bare", medians(5, timer(f"aforge check --batch {batch}"))[0] / len(BATCH), bare, 0.05)
    for rival, command in [
        ("nono", "nono run --silent --allow-cwd -- bash -c 'cat src/1/2.txt'"),
        ("nono with rollback", f"nono run --silent --allow . --rollback --no-rollback-prompt -- bash -c {CHANGE}"),
        ("sandbox-runtime", "srt -c 'cat src/1/2.txt'"),
    ]:
        if shutil.which(command.split()[0]):
            taken, bare = medians(15, timer(command), timer(BARE))
            compare(f"{rival}, beside bare", taken, bare)


def hook_memory() -> None:
    root, text = project("hooked", 1), "some words\n" * 660_000
    calls = [
        ("", {"tool_name": "Write", "tool_input": {"file_path": "large", "content": text}}),
        ("", {"tool_name": "mcp__db__add_rows", "tool_input": {"rows": [{"a": 1}] * 800_000}}),
        ("", {"tool_name": "mcp__db__delete_rows", "tool_input": {"rows": [{"a": "b" * 800}] * 9_900}}),
        ("", {"tool_name": "mcp__db__add_note", "tool_input": {"note": text}}),
        ("", {"tool_name": "Bash", "tool_input": {"command": text}}),
        ("--after", {"tool_name": "Read", "tool_input": {"file_path": "large"}, "tool_response": f"{text} AKIA{'Q7' * 8}"}),
    ]
    (root / "aforge.toml").write_text("agents.wait_seconds = 0")
    shell("aforge trust")
    for flag, call in calls:
        (HOME / "call").write_text(json.dumps({"session_id": "a", "cwd": str(root), **call}))
        timer(f"/usr/bin/time -f %M -ao {HOME}/peaks aforge hook claude {flag}", fed=HOME / "call")()
    peaks = [int(peak) // 1024 for peak in (HOME / "peaks").read_text().split()]
    row("A hook's peak memory with six calls of 8 MB", f"{peaks} MiB", "100 MiB", max(peaks) < 100)


def large() -> None:
    small = project("beside", 1000)
    commit_and_warm_up()
    for files in (100_000, 500_000):
        root = project("large", files)
        commit_and_warm_up()
        many, few = medians(100, timer(f"aforge run -c {CHANGE}", folder=root), timer(f"aforge run -c {CHANGE}", folder=small))
        compare(f"`run` that changes one of {files:,} files, beside 1,000", many, few, 2)


def deletion() -> None:
    project("deleted", 10_000)
    commit_and_warm_up()
    shell("cp -a src ~/deleted-src")
    fill = f"rm -rf {SNAPSHOTS}; cp -a ~/deleted-src src"
    shell("rm -rf src")
    governed, plain = medians(5, *(timer(f"{prefix}rm -rf src", before=fill) for prefix in ("aforge run -- ", "")))
    compare("`rm -rf` of 10,000 source files under `run`, beside without", governed, plain)


def undo() -> None:
    project("undone", 10_000)
    commit_and_warm_up()
    copy = timer(f"cp -a src {HOME}/copy", before=f"rm -rf {HOME}/copy")
    undone, copied = medians(5, timer("aforge undo", before="aforge run -c 'rm -rf src'"), copy)
    compare("Undo of 10,000 deleted files, beside `cp -a`", undone, copied, 1.5)


def builds() -> None:
    """Nothing is fetched, so that no registry's speed is in the figures."""
    if not shutil.which("cargo"):
        row("`cargo build` and `npm ci` under `run`", "not timed, since this user has no cargo")
        return
    project("crate", 0)
    shell("cargo init --name sample")
    function = "pub fn f{0}(text: &str) -> Vec<String> {{ text.split('a').map(|it| format!(\"{{it}}{0}\")).collect() }}\n"
    Path("src/lib.rs").write_text("".join(function.format(number) for number in range(1500)))
    governed, plain = medians(7, *(timer(f"{prefix}cargo build", before="rm -rf target") for prefix in ("aforge run -- ", "")))
    compare("`cargo build` under `run`, beside without", governed, plain, 1.05)
    if not shutil.which("npm"):
        return
    for number in range(100):
        project(f"packages/{number}/package", 60)
        Path("package.json").write_text(json.dumps({"name": f"sample-{number}", "version": "1.0.0"}))
    project("site", 0)
    shell("mkdir packed; for n in {0..99}; do tar czf packed/$n.tgz --exclude .git -C ~/packages/$n package; done")
    shell("echo node_modules > .gitignore; echo {} > package.json; npm install --offline --no-audit ./packed/*.tgz")
    install = "npm ci --offline --no-audit --no-fund"
    governed, plain = medians(7, *(timer(prefix + install, before="rm -rf node_modules") for prefix in ("aforge run -- ", "")))
    compare("`npm ci` under `run`, beside without", governed, plain, 1.15)


def removal() -> None:
    files = 50_000
    project("modules", files)
    shell("rm -rf .git")
    project("emptied", 0)
    shell("echo node_modules > .gitignore")
    fill = "aforge gc --days 0; cp -a ~/modules/src node_modules; aforge run -c 'touch .gitignore'"
    governed, plain = medians(5, *(timer(f"{prefix}rm -rf node_modules", before=fill) for prefix in ("aforge run -- ", "")))
    added = 1000 * (governed - plain) / files
    measured = f"{governed / plain:.3g}× ({governed:,.0f} ms and {plain:,.0f} ms), or {added:.0f} µs for each file"
    row("`rm -rf` of 50,000 files under `run`, beside without", measured, "2.5×, or 50 µs", governed <= 2.5 * plain or added <= 50)


def earlier() -> None:
    """Each binary has a project and a state of its own, since their formats may differ."""
    if not shutil.which("aforge-earlier"):
        return
    starts_timed: dict[str, list[Timer]] = {}
    bulk_timed: dict[str, list[Timer]] = {}
    for binary in ("aforge", "aforge-earlier"):
        root, state, call = project(f"for-{binary}", 1000), HOME / f".state-of-{binary}", HOME / f"call-of-{binary}"
        prefix = f"env AFORGE_HOME={state} {binary}"
        shell(f"for _ in 1 2 3 4; do {prefix} run -c {CHANGE}; sleep 1; done; sync")
        write_hook_call(call, root)
        for work, once in {
            "`check`": timer(f"{prefix} check -c 'rm -rf src/7'"),
            "A hook's decision": timer(f"{prefix} hook claude", fed=call),
            "A read-only `run`": timer(f"{prefix} run -c 'cat src/1/2.txt'"),
            "A writing `run`": timer(f"{prefix} run -c {CHANGE}"),
        }.items():
            starts_timed.setdefault(work, []).append(once)
        project(f"bulk-for-{binary}", 10_000)
        prefix = f"env AFORGE_HOME={state}-bulk {binary}"
        for work, once in {
            "A first writing run among 10,000 files": timer(f"{prefix} run -c {CHANGE}", before=f"rm -rf {state}-bulk"),
            "Undo of 10,000 deleted files": timer(f"{prefix} undo", before=f"{prefix} run -c 'rm -rf src'"),
        }.items():
            bulk_timed.setdefault(work, []).append(once)
    for rounds, timed in ((300, starts_timed), (7, bulk_timed)):
        for work, pair in timed.items():
            now, before = medians(rounds, *pair)
            compare(f"{work}, beside the earlier binary", now, before, 1.1)


def output() -> None:
    """The project has twenty secrets, so that each byte is searched for all their spellings."""
    project("printed", 1000)
    Path(".env").write_text("".join(f"KEY_{number}={chance.randbytes(16).hex()}\n" for number in range(20)))
    text = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.parent.glob("crates/*/src/**/*.rs")))
    (HOME / "text").write_bytes((text * (OUTPUT_BYTES // len(text) + 1))[:OUTPUT_BYTES])
    piped = [f"/usr/bin/time -f %M -o {HOME}/peak aforge run -- cat {HOME}/text", f"cat {HOME}/text"]
    governed, plain = medians(15, *(timer(f"bash -c '{command} | cat'") for command in piped))
    compare("150 MiB of output through `run`, beside the bare pipe", governed, plain, 3)
    peak = int((HOME / "peak").read_text()) / 1024
    row("Its peak memory", f"{peak:.0f} MiB", "50 MiB", peak < 50)


def growth() -> None:
    project("huge", 0)
    shell(f"rm -rf {SNAPSHOTS}; head -c 1G /dev/urandom > data")
    # The first write to a file saves all of it.
    shell("aforge run -c 'printf y | dd of=data bs=1 seek=100000000 conv=notrunc'; aforge gc")
    before = sum(file.stat().st_size for file in SNAPSHOTS.rglob("*") if file.is_file())
    shell("aforge run -c 'printf x | dd of=data bs=1 seek=500000000 conv=notrunc'")
    grown = (sum(file.stat().st_size for file in SNAPSHOTS.rglob("*") if file.is_file()) - before) / 2**20
    row("Store growth after changing 1 byte of a saved 1 GiB file", f"{grown:.1f} MiB", "16 MiB", grown <= 16)


for credentials in (".ssh", ".aws"):
    (HOME / credentials).mkdir()
print(HEADING)
for part in sys.argv[1].split():
    {run.__name__: run for run in (starts, hook_memory, large, deletion, undo, builds, removal, earlier, output, growth)}[part]()
sys.exit(bool(missed))
