"""Timing and checking on the GPU.

Large kernels run into the power limit, so the clock depends on what the GPU is doing. A user's job runs one
library, at the clock that its own power draw allows. So each side is captured in a CUDA graph over inputs
that together exceed L2, and is replayed alone and without a pause until the clock has settled, and only then
timed.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from results import Pace

Call = Callable[[], object]

MIN_SAMPLES = 5
L2_ERASER_BYTES = 128 << 20
EAGER_BATCH = 200  # well under the depth of the launch queue, so the host never waits for the GPU


def largest_error(got: Tensor, expected: Tensor) -> float:
    """Each element's error over its own size plus that of its row. NaN if any element is."""
    expected = expected.float()
    size = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    return ((got - expected).abs() / size.clamp(min=1e-30)).max().item()


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """Captures on the current stream, which must not be the default one."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def time_replay(graph: torch.cuda.CUDAGraph) -> float:
    """Microseconds for a replay that follows another, which hides its launch.

    L2 is overwritten first: loads that ask to be evicted early would go on hitting what another side left.
    """
    torch.zeros(L2_ERASER_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def time_eager(call: Call) -> float:
    """Microseconds of host time for one call."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(EAGER_BATCH):
        call()
    return (time.perf_counter() - start) * 1e6 / EAGER_BATCH


def alternate(timers: Mapping[str, Callable[[], float]], seconds_each: float) -> dict[str, float]:
    """The median of each timer, taken in turns, forwards and backwards."""
    samples: dict[str, list[float]] = {side: [] for side in timers}
    order = list(timers)
    deadline = time.perf_counter() + seconds_each * len(order)
    while order and (len(samples[order[0]]) < MIN_SAMPLES or time.perf_counter() < deadline):
        for side in order:
            samples[side].append(timers[side]())
        order.reverse()
    return {side: statistics.median(times) for side, times in samples.items()}


def sustain(graph: torch.cuda.CUDAGraph, pace: Pace) -> float:
    """Microseconds for a replay, in an unbroken run of them that follows the settling time."""
    replay_seconds = time_replay(graph) * 1e-6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(round(pace.settle / replay_seconds)):
        graph.replay()
    count = math.ceil(pace.seconds / replay_seconds)
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / count


def time_graphs(graphs: Mapping[str, torch.cuda.CUDAGraph], pace: Pace) -> dict[str, float]:
    """Microseconds for a replay of each. The order A B B A cancels a steady drift of the temperature."""
    if pace.alternate:
        return alternate({side: partial(time_replay, graph) for side, graph in graphs.items()}, pace.seconds)
    times = dict.fromkeys(graphs, 0.0)
    # A GPU that has been idle is allowed more power at first, which would favour the first side by 2%.
    sustain(graphs[list(graphs)[-1]], pace)
    for side in [*graphs, *reversed(list(graphs))]:
        times[side] += sustain(graphs[side], pace) / 2
    return times
