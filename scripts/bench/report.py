"""Turns results into a table, JSON and a plot."""

import json
import statistics
from dataclasses import asdict
from itertools import product
from pathlib import Path

from results import RULE, TUNED, Result

HEADER = f"{'case':<40} {'us':>9} {'peer us':>9} {'speedup':>7} {'TFLOP/s':>7} {'GB/s':>5}  peer, plan"


def rows(result: Result) -> str:
    """The rule's plan, then the other sides from the fastest."""
    peer = result.peer
    lines = []
    shown = [timing for timing in result.timings if timing.failure or not timing.is_peer]
    for timing in sorted(shown, key=lambda each: (each.side != RULE, each.us or float("inf"))):
        label = "  forced" if timing.us and timing.side == timing.plan else f"  {timing.side}"
        label = result.case if timing.side == RULE else label
        if not timing.us:
            lines.append(f"{label:<40} FAILED: {timing.failure} {timing.plan}")
            continue
        rates = f"{result.flops / timing.us / 1e6:7.1f} {result.bytes / timing.us / 1e3:5.0f}"
        against = f"{peer.us:9.2f} {peer.us / timing.us:7.3f}" if peer and peer.us else f"{'-':>9} {'-':>7}"
        lines.append(f"{label:<40} {timing.us:9.2f} {against} {rates}  {peer and peer.side}, {timing.plan}")
    return "\n".join(lines)


def by_set(results: list[Result]) -> dict[str, list[Result]]:
    sets: dict[str, list[Result]] = {}
    for result in results:
        sets.setdefault(result.set, []).append(result)
    return sets


def summary(results: list[Result]) -> str:
    is_tuned = any(timing.side == TUNED for result in results for timing in result.timings)
    lines = [f"{'set':<15} {'measured':>8} {'geomean':>7} {'minimum':>7}"]
    for (name, members), side in product(by_set(results).items(), [RULE, TUNED] if is_tuned else [RULE]):
        speedups = [speedup for result in members if (speedup := result.speedup(side))]
        figures = f" {statistics.geometric_mean(speedups):7.3f} {min(speedups):7.3f}" if speedups else ""
        label = name if side == RULE else f"  {side}"
        lines.append(f"{label:<15} {f'{len(speedups)}/{len(members)}':>8}{figures}")
    return "\n".join(lines)


def write(results: list[Result], folder: Path) -> None:
    table = "\n".join([HEADER, *map(rows, results), "", summary(results), ""])
    (folder / "table.txt").write_text(table)
    records = [asdict(result) | {"speedup": result.speedup()} for result in results]
    (folder / "results.json").write_text(json.dumps(records, indent=1))


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and not needed until the end

    sets = {
        name: speedups
        for name, members in by_set(results).items()
        if (speedups := [speedup for result in members if (speedup := result.speedup())])
    }
    figure = Figure(figsize=(8, 1 + 0.28 * len(sets)), layout="constrained")
    axes = figure.subplots()
    for row, speedups in enumerate(sets.values()):
        mean = statistics.geometric_mean(speedups)
        axes.plot(speedups, [row] * len(speedups), "o", color="tab:blue", alpha=0.4, markersize=5)
        axes.plot(mean, row, "|", color="black", markersize=13, markeredgewidth=2)
        axes.text(1.01, row, f"{mean:.2f}", transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(sets)), list(sets), fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over Kiln's: a dot for each case, a bar for their geometric mean")
    figure.savefig(path, dpi=120)
