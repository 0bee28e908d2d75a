"""The benchmark's child process: compiles every plan, then checks and times one case after another."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import torch

import kiln
import kiln.torch
import measure
from baseline import Baseline, BaselineLaunch
from gemm import EagerLinear
from results import RULE, TUNED, Job, Pace, Result, Timing
from sets import SETS
from workloads import Round, Workload

# The inputs that a measurement rotates through: ten times the L2 of an H100, so that no cache policy can keep
# a useful part of them, or over twice for tensors so small that this would take too many sets.
ROTATION_BYTES = 512 << 20
SMALL_ROTATION_BYTES = 128 << 20
MANY_SETS = 64
REPLAY_SECONDS = 1e-3  # long enough to dwarf the cost of starting a replay
TUNED_CANDIDATES = 8


@dataclass
class Entry:
    """One of Kiln's sides, compiled."""

    plan: kiln.Plan
    name: str
    workspace_bytes: int


def build(session: kiln.Session, graph: kiln.Graph, dims: dict[str, int], name: str | None) -> Entry:
    plan = session.plan(graph, name)
    launch = plan.prepare(dims)
    return Entry(plan, launch.name, launch.workspace_bytes)


def tune(session: kiln.Session, workload: Workload, pace: Pace) -> Entry:
    graph, dims = workload.graphs[""], workload.dims
    values = {symbol: [value] for symbol, value in dims.items()}
    session.tune([graph], values, candidates=TUNED_CANDIDATES, budget=max(pace.seconds, 1e-3))
    return build(session, graph, dims, None)


def build_candidates(
    session: kiln.Session, workload: Workload, pool: ThreadPoolExecutor
) -> list[Future[Entry]]:
    """Compiles what tune() will time, so that no case waits for the compiler."""
    graph, dims = workload.graphs[""], workload.dims
    with suppress(kiln.Error):  # tune() fails in the same way, and reports it
        ranked = session.explain(graph, dims).plans[:TUNED_CANDIDATES]
        return [pool.submit(build, session, graph, dims, candidate.plan) for candidate in ranked]
    return []


def sides_of(
    session: kiln.Session, job: Job, workload: Workload, top: int
) -> dict[str, tuple[kiln.Graph, str | None]]:
    """Each of Kiln's sides, with its graph and the plan that it forces."""
    plain = workload.graphs[""]
    sides: dict[str, tuple[kiln.Graph, str | None]] = {
        label or RULE: (graph, None) for label, graph in workload.graphs.items()
    }
    try:
        ranked = [candidate.plan for candidate in session.explain(plain, workload.dims).plans]
    except kiln.Error:
        ranked = []  # building the first side fails in the same way, and reports it
    if workload.engine:
        general = kiln.Session(mode="fallback").explain(plain, workload.dims).plans
        ranked = list(dict.fromkeys(ranked + [candidate.plan for candidate in general]))
        ranked = [name for name in ranked if name.startswith(workload.engine)] or [workload.engine]
        sides[RULE] = (plain, ranked[0])
    if workload.few_rows and ranked and "dependent=1" in ranked[0]:
        sides["no PDL"] = (plain, ranked[0].replace("dependent=1", "dependent=0"))
    sides |= {name: (plain, name) for name in ranked[1:top] + job.forced}
    return {side: request for side, request in sides.items() if side not in job.failed}


class CaseRunner:
    """Measures one case. It tells the driver before each side first runs, so that a hang has a culprit."""

    def __init__(
        self, job: Job, workload: Workload, baseline: BaselineLaunch | None, driver: Connection
    ) -> None:
        self.job, self.workload, self.baseline, self.driver = job, workload, baseline, driver
        self.timings = {side: Timing(side, failure=why) for side, why in job.failed.items()}

    @contextmanager
    def trying(self, timing: Timing) -> Iterator[Timing]:
        """Keeps a side's failure and goes on, unless the GPU has faulted, which ends the worker."""
        self.driver.send(timing.side)
        self.timings[timing.side] = timing
        try:
            yield timing
        except RuntimeError as error:
            timing.failure = str(error)
        torch.cuda.synchronize()

    def check(self, timing: Timing, call: measure.Call, tensors: Round, expected: torch.Tensor) -> None:
        got = tensors.tensors[-1]
        got.fill_(math.nan)
        call()
        error = measure.largest_error(tensors.decode() if tensors.decode else got, expected)
        timing.error = error if math.isfinite(error) else None
        if not error <= self.workload.tolerance:
            raise RuntimeError(f"wrong result: error {error:.3g}, over {self.workload.tolerance}")

    def time_replays(self, entries: dict[str, Callable[[], Entry]], pace: Pace) -> dict[str, float]:
        workload = self.workload
        sets = max(min(ROTATION_BYTES / workload.bytes, MANY_SETS), SMALL_ROTATION_BYTES / workload.bytes)
        rounds = [workload.make_round() for _ in range(math.ceil(sets))]
        if self.baseline:
            for each in rounds:
                each.peers = {"baseline": partial(self.baseline.run, each.tensors)}
        estimate = max(workload.flops / workload.flops_rate, workload.bytes / 3e12, 2e-6)
        schedule = rounds * math.ceil(REPLAY_SECONDS / (estimate * len(rounds)))
        first = rounds[0]
        expected = first.expected()
        graphs = {}
        workspaces = []

        for side in [side for side in first.peers if side not in self.job.failed]:
            with self.trying(Timing(side, is_peer=True)):
                first.peers[side]()
                graphs[side] = measure.capture([each.peers[side] for each in schedule])

        for side, make in entries.items():
            with self.trying(Timing(side)) as timing:
                entry = make()
                timing.plan = entry.name
                workspaces.append(torch.empty(entry.workspace_bytes, dtype=torch.uint8, device="cuda"))
                run = partial(entry.plan.execute, workspace=workspaces[-1])
                # Once alone, and once back to back with itself as it will be timed.
                self.check(timing, partial(run, first.tensors), first, expected)
                graph = measure.capture([partial(run, each.tensors) for each in schedule])
                self.check(timing, graph.replay, first, expected)
                graphs[side] = graph

        self.driver.send("")
        return {side: us / len(schedule) for side, us in measure.time_graphs(graphs, pace).items()}

    def time_host(self, tensors: Round, pace: Pace) -> dict[str, float]:
        x, w_transposed, y = tensors.tensors
        w = w_transposed.t()
        torch.backends.cuda.preferred_blas_library("default")
        expected = tensors.expected()
        calls: dict[str, Callable[[], torch.Tensor]] = {
            RULE: lambda: kiln.torch.linear(x, w, out=y),
            "torch.mm": lambda: torch.mm(x, w_transposed, out=y),
        }
        if "gradients" in self.job.case:
            x, w = x[None].requires_grad_(), w.requires_grad_()
            calls = {
                RULE: lambda: kiln.torch.linear(x, w),
                "F.linear": lambda: torch.nn.functional.linear(x, w),
            }

        def keep(call: Callable[[], torch.Tensor]) -> None:
            y.copy_(call().detach().view_as(y))

        timers = {}
        for side in [side for side in calls if side not in self.job.failed]:
            with self.trying(Timing(side, is_peer=side != RULE)) as timing:
                self.check(timing, partial(keep, calls[side]), tensors, expected)
                timers[side] = partial(measure.time_eager, calls[side])
        self.driver.send("")
        return measure.alternate(timers, pace.seconds)

    def run(self, entries: dict[str, Callable[[], Entry]], pace: Pace) -> Result:
        if isinstance(self.workload, EagerLinear):
            times = self.time_host(self.workload.make_round(), pace)
        else:
            times = self.time_replays(entries, pace)
        for side, us in times.items():
            self.timings[side].us = us
        timings = list(self.timings.values())
        return Result(self.job.set, self.job.case, timings, self.workload.flops, self.workload.bytes)


def work(jobs: list[Job], top: int, pace: Pace, driver: Connection) -> None:
    """Sends None as a sign of life until the first case, then sides' names and Results."""
    session = kiln.torch.session()
    workloads = [SETS[job.set](job.case) for job in jobs]
    tuner = kiln.Session(jobs[0].tuning_cache) if jobs[0].tuning_cache else None
    with ThreadPoolExecutor() as pool:
        entries = [
            {
                side: pool.submit(build, session, graph, workload.dims, name)
                for side, (graph, name) in sides_of(session, job, workload, top).items()
            }
            for job, workload in zip(jobs, workloads, strict=True)
        ]
        futures = [future for sides in entries for future in sides.values()]
        if tuner:
            futures += [
                future for workload in workloads for future in build_candidates(tuner, workload, pool)
            ]
        baseline = Baseline(*jobs[0].baseline) if jobs[0].baseline else None
        launches = pool.map(
            lambda each: BaselineLaunch(baseline, each.graphs[""], each.dims) if baseline else None, workloads
        )
        torch.cuda.set_stream(torch.cuda.Stream())
        for _ in as_completed(futures):
            driver.send(None)

    torch.manual_seed(0)
    for job, workload, sides, launch in zip(jobs, workloads, entries, launches, strict=True):
        driver.send("")
        makers: dict[str, Callable[[], Entry]] = {side: future.result for side, future in sides.items()}
        if tuner and TUNED not in job.failed:
            makers[TUNED] = partial(tune, tuner, workload, pace)
        driver.send(CaseRunner(job, workload, launch, driver).run(makers, pace))
