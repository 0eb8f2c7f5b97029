"""The measurements behind scripts/bench-databases, on a database that pgbench fills."""

import os
import sys
from pathlib import Path

from table import HEADING, missed, row
from timing import Timer, compare, medians, shell, timer

HOME = Path.home()
URL = f"postgres://app@127.0.0.1:{os.environ['PGPORT']}/shop"
READ = f"psql -Xq {URL} -c 'SELECT 1'"
WRITE = f"psql -Xq {URL} -c 'UPDATE pgbench_branches SET bbalance = bbalance + 1'"
# With this scale the database takes a little over 100 MiB on disk.
SCALE = 7


def project(name: str, settings: str) -> Path:
    """Its commands go through a shell under another name, so that aforge sees no more of them than of a test."""
    root = HOME / name
    root.mkdir()
    os.chdir(root)
    (root / "aforge.toml").write_text(settings)
    shell(f"git init -q; ln -s /bin/bash {HOME}/{name}-tool; aforge trust")
    return root


def run(root: Path, script: str, before: str = "") -> Timer:
    return timer(f'/usr/bin/time -f %M -ao {HOME}/peaks aforge run -- {root}-tool -c "{script}"', folder=root, before=before)


shell(f"createdb -h 127.0.0.1 -U app shop; pgbench -iq -s {SCALE} {URL}")
# pgbench leaves its text blank, which would flatter any compression.
shell(f"psql {URL} -c 'UPDATE pgbench_accounts SET filler = md5(aid::text) || md5(bid || aid::text)' -c 'VACUUM FULL ANALYZE'")
server = f"localhost:{os.environ['PGPORT']}"
saved = project("saved", f"databases.urls = ['{URL}']")
unsaved = project("unsaved", f"network.hosts = ['{server}']\ndatabases.unsaved = ['{server}']")
dump = timer(f"pg_dump -Fc -f {HOME}/dump {URL}")

print(HEADING)
undo = timer(f"/usr/bin/time -f %M -ao {HOME}/peaks aforge undo", folder=saved, before=f'aforge run -c "{WRITE}"')
for work, rounds, timed, baseline, most in [
    ("A run that does not connect, beside one with no database", 100, run(saved, "true"), run(project("none", ""), "true"), 1.05),
    ("A run that finds it unchanged, beside the same with no checkpoints", 60, run(saved, READ), run(unsaved, READ), 2),
    ("A run that takes a checkpoint, beside `pg_dump -Fc`", 7, run(saved, READ, before=WRITE), dump, 1.2),
    ("A run that writes, beside `pg_dump -Fc`", 7, run(saved, WRITE), dump, 1.2),
    ("A run that writes after somebody else did, beside `pg_dump -Fc`", 7, run(saved, WRITE, before=WRITE), dump, None),
    ("Undo, beside `pg_restore`", 3, undo, timer(f"pg_restore -1 --clean -d {URL} {HOME}/dump"), None),
]:
    taken, beside = medians(rounds, timed, baseline)
    compare(work, taken, beside, most)
peak = max(map(int, (HOME / "peaks").read_text().split())) / 1024
row("Peak memory", f"{peak:.0f} MiB", "100 MiB", peak < 100)
sys.exit(bool(missed))
