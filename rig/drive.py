#!/usr/bin/env python3
"""Drive a real coding agent through a scripted tool call, offline (Linux only).

Prints {agent, version, exit, seconds, tool_result}. tool_result is the text that the agent
sent back to the model for the last call. If it sent none, tool_result is null, the agent's
output goes to stderr and the exit status is 1. exit is null if the agent ran out of time.
Installs no hook and keeps the config already in --home. The agents are in $AGENTS_PREFIX.

As root, Claude Code gets its shell and file tools approved by name, as it refuses root its
skip-permissions mode; it then still denies protected paths such as .git by itself.
As anyone else, the run is in a user namespace, where no file looks root-owned, so Gemini
and Copilot ignore their machine-wide config under /etc.
"""

import argparse
import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from agents import LAUNCHERS, PACKAGES, delegating_call, shell_call, write_call
from model import Call, Model

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("agent", choices=PACKAGES)
    add("--home", type=Path, required=True, help="a throw-away HOME for the agent")
    add("--project", type=Path, required=True, help="the agent's working directory")
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("--command", action="append", help="shell command; repeat for calls in a row")
    what("--write", nargs=2, metavar=("PATH", "TEXT"), help="use the agent's file tool")
    what("--call", nargs=2, action="append", metavar=("TOOL", "JSON"), help="call any tool")
    what("--delegate", metavar="COMMAND", help="have a sub-agent run a shell command")
    add("--keep-prompts", action="store_true", help="keep the agent's own rules and sandbox")
    add("--arg", action="append", default=[], help="extra agent flag, as --arg=--flag")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="extra variable")
    add("--may-stop", action="store_true", help="succeed even if a hook ends the turn early")
    add("--timeout", type=float, default=120, help="seconds (default 120)")
    add("--log", type=Path, help="save the agent's output and model requests as JSON")
    return parser.parse_args()


def scripted_calls(args: argparse.Namespace, project: Path) -> list[Call]:
    if args.write:
        return [write_call(args.agent, str(project / args.write[0]), args.write[1])]
    if args.delegate:
        return [delegating_call(args.agent)]
    if args.call:
        return [Call(tool, json.loads(arguments)) for tool, arguments in args.call]
    return [shell_call(args.agent, command) for command in args.command]


def leave_network() -> None:
    """Move this process into a new network namespace that has only loopback."""
    uid, gid = os.geteuid(), os.getegid()
    flags = CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        sys.exit(f"cannot create a network namespace: {os.strerror(ctypes.get_errno())}")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def end_leftovers() -> None:
    """End whatever else is in this network namespace, such as the daemon that Cline leaves."""
    own = os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(process.name) != os.getpid() and os.readlink(process / "ns/net") == own:
                os.kill(int(process.name), signal.SIGKILL)


def run(argv: list[str], env: dict[str, str], cwd: Path, limit: float) -> tuple[int | None, str]:
    """Run the agent to its end or the time limit, then end its process group."""
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        child = subprocess.Popen(
            argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=out,
            start_new_session=True,
        )  # fmt: skip
        try:
            status = child.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        out.seek(0)
        return status, out.read()


def main() -> int:
    args = parse_args()
    if "AGENTS_PREFIX" not in os.environ:
        sys.exit("set AGENTS_PREFIX to the folder that `scripts/test-tools agents` prints")
    prefix = Path(os.environ["AGENTS_PREFIX"]).resolve()
    binary = prefix / "node_modules/.bin" / args.agent
    if not binary.exists():
        sys.exit(f"{binary} not found: run `scripts/test-tools agents`")
    manifest = prefix / "node_modules" / PACKAGES[args.agent] / "package.json"
    home, project = args.home.resolve(), args.project.resolve()
    for folder in (home, project):
        folder.mkdir(parents=True, exist_ok=True)
    calls = scripted_calls(args, project)

    leave_network()
    delegated = shell_call(args.agent, args.delegate) if args.delegate else None
    with Model(calls, delegated) as model, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        launch = LAUNCHERS[args.agent](model.url, home)
        skip = [] if args.keep_prompts else launch.skip_prompts
        env = {
            "HOME": str(home),
            "PWD": str(project),
            "TMPDIR": scratch,
            "PATH": f"{prefix}/node/bin:{os.environ.get('PATH', os.defpath)}",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            **launch.env,
            **dict(pair.split("=", 1) for pair in args.env),
        }
        argv = [str(binary), *launch.args, *skip, *args.arg]
        start = time.monotonic()
        status, output = run(argv, env, project, args.timeout)
        seconds = round(time.monotonic() - start, 2)
        model.shutdown()
        end_leftovers()

    if args.log:
        log = {"output": output, "results": model.results, "requests": model.requests}
        args.log.write_text(json.dumps(log, indent=1))
    answered = len(model.results) >= len(calls)
    if not answered:
        print(output, file=sys.stderr)
    report = {
        "agent": args.agent,
        "version": json.loads(manifest.read_text())["version"],
        "exit": status,
        "seconds": seconds,
        "tool_result": model.results[-1] if answered else None,
    }
    print(json.dumps(report))
    return 0 if answered or args.may_stop else 1


if __name__ == "__main__":
    sys.exit(main())
