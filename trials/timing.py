"""Times commands beside each other. They take turns, so a slow spell falls on all alike."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from table import row

Timer = Callable[[], float]


def shell(script: str) -> None:
    subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def timer(command: str, *, folder: Path | None = None, before: str = "", fed: Path = Path(os.devnull)) -> Timer:
    """Gives milliseconds."""
    words, place = shlex.split(command), folder or Path.cwd()
    program = shutil.which(words[0]) or words[0]
    streams = [(os.POSIX_SPAWN_OPEN, 0, str(fed), os.O_RDONLY, 0)]
    streams += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]

    def once() -> float:
        os.chdir(place)
        if before:
            shell(f"{before}; sync")
        started = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(program, words, os.environ, file_actions=streams), 0)
        taken = time.perf_counter() - started
        if status:
            sys.exit(f"`{command}` failed in {place}")
        return 1000 * taken

    return once


def medians(rounds: int, *timers: Timer) -> list[float]:
    return [median(times) for times in zip(*([once() for once in timers] for _ in range(rounds)))]


def compare(work: str, measured: float, baseline: float, most: float | None = None) -> None:
    ratio = measured / baseline
    row(work, f"{ratio:.3g}× ({measured:,.2f} ms and {baseline:,.2f} ms)", f"{most}×" if most else "", not most or ratio <= most)
