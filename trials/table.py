"""Prints a benchmark's figures as a table, and remembers the targets that were missed."""

HEADING = "| Work | Measured | Target | |\n|---|---|---|---|"
missed: list[str] = []


def row(work: str, measured: str, target: str = "", is_met: bool = True) -> None:
    print(f"| {work} | {measured} | {target} | {target and ('met' if is_met else 'MISSED')} |", flush=True)
    missed.extend([] if is_met else [work])
