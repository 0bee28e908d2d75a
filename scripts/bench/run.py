#!/usr/bin/env python3
"""Checks Kiln's results on the cases of cases.csv and on drawn ones, and times it against its peers.

The work is done in a child process, which is restarted past a plan or a case that hangs or faults.
"""

import argparse
import csv
import json
import multiprocessing
import re
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import report
from draws import draw_cases
from results import RULE, TUNED, Job, Pace, Result, Timing

START_SECONDS = 120  # the longest silence while importing and compiling


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help='a regular expression, searched for in "SET CASE"')
    add("--list", action="store_true", help="print the chosen cases and stop")
    add("--top", type=int, default=1, metavar="N", help="time the first N plans of the ranking")
    add("--plans", type=Path, metavar="FILE", help='time these too: JSON, {"CASE": ["PLAN", ...]}')
    add("--tune", action="store_true", help="also time the plan that the tuner picks, in KILN_MODE")
    add("--baseline", type=Path, metavar="LIBRARY", help="another build's libkiln.so, as the only peer")
    add("--seed", type=int, default=0, help="of the drawn cases (%(default)s)")
    add(
        "--draws",
        type=int,
        default=100,
        metavar="N",
        help="cases of gemm_drawn, to which others are in proportion",
    )
    add(
        "--settle", type=float, default=0.25, help="seconds that a side runs before it is timed (%(default)s)"
    )
    add("--seconds", type=float, default=0.25, help="of timing in each of a side's two runs (%(default)s)")
    add("--alternate", action="store_true", help="alternate the sides' replays, in place of sustained runs")
    add("--timeout", type=float, default=10, help="seconds after which a side has hung (%(default)s)")
    add("--out", type=Path, default=Path("build/bench"), help="the folder for results (%(default)s)")
    add("--no-plot", action="store_true")
    arguments = parser.parse_args()

    try:
        pattern = re.compile(arguments.filter)
        forced = json.loads(arguments.plans.read_bytes()) if arguments.plans else {}
    except (re.error, OSError, ValueError) as error:
        parser.error(f"{'filter' if isinstance(error, re.error) else arguments.plans}: {error}")
    if not isinstance(forced, dict) or not all(isinstance(names, list) for names in forced.values()):
        parser.error(f"{arguments.plans}: expected a map from cases to lists of plans")
    with Path(__file__).with_name("cases.csv").open(newline="") as file:
        fixed = [(row["set"], row["case"]) for row in csv.DictReader(file)]
    cases = draw_cases(arguments.seed, arguments.draws) + fixed
    jobs = [Job(name, case, forced.get(case, [])) for name, case in cases]
    if unknown := forced.keys() - {job.case for job in jobs}:
        parser.error(f"{arguments.plans}: there is no case {min(unknown)!r}")
    arguments.jobs = [job for job in jobs if pattern.search(f"{job.set} {job.case}")]
    if not arguments.jobs:
        parser.error(f"no case matches {arguments.filter!r}")
    for job in arguments.jobs:
        job.tuning_cache = str(arguments.out / "tuning") if arguments.tune else ""
        job.baseline = arguments.baseline and (str(arguments.baseline), str(arguments.out / "baseline"))
    return arguments


def start_worker(jobs: list[Job], top: int, pace: Pace, driver: Connection) -> None:
    import worker  # only the child pays for PyTorch

    worker.work(jobs, top, pace, driver)


def run_worker(jobs: list[Job], arguments: argparse.Namespace) -> Iterator[Result]:
    """Takes jobs off the front of `jobs` until none is left, or the worker hangs or dies."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    pace = Pace(arguments.seconds, arguments.settle, arguments.alternate)
    process = multiprocessing.get_context("fork").Process(
        target=start_worker, args=(jobs, arguments.top, pace, writer)
    )
    process.start()
    writer.close()
    side: str | None = None  # what the worker is running: "" for the case as a whole
    why = "hung"
    try:
        while jobs:
            # All the sides of a case are timed between two messages, and so are the tuner's candidates.
            sides = arguments.top + len(jobs[0].forced) + 8 if side in ("", TUNED) else 0
            timing = 2 * (pace.settle + pace.seconds) * sides
            if not reader.poll(START_SECONDS if side is None else arguments.timeout + timing):
                break
            message = reader.recv()
            if isinstance(message, Result):
                del jobs[0]
                yield message
            else:
                side = message
    except EOFError:
        why = "stopped the worker"
    finally:
        process.kill()
        process.join()

    if not jobs:
        return
    if side is None:
        sys.exit("the worker did not reach its first case")
    if side:
        jobs[0].failed[side] = why
    else:
        job = jobs.pop(0)
        yield Result(job.set, job.case, [Timing(RULE, failure=f"the case {why}")])


def main() -> int:
    arguments = parse_arguments()
    jobs: list[Job] = arguments.jobs
    if arguments.list:
        print(*(f"{job.set} {job.case}" for job in jobs), sep="\n")
        return 0

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = []
    print(report.HEADER, flush=True)
    while jobs:
        for result in run_worker(jobs, arguments):
            results.append(result)
            print(report.rows(result), flush=True)
            report.write(results, arguments.out)
    print(f"\n{report.summary(results)}", flush=True)
    if not arguments.no_plot:
        report.plot(results, arguments.out / "plot.png")
    return int(any(timing.failure for result in results for timing in result.timings))


if __name__ == "__main__":
    sys.exit(main())
