"""What the benchmark's driver and its worker pass between them."""

from dataclasses import dataclass, field

# The side that every summary is about: the plan that Kiln picks by itself.
RULE = "kiln"
TUNED = "tuned"


@dataclass
class Job:
    """One case to measure."""

    set: str
    case: str
    forced: list[str]
    # Why each of these sides stopped an earlier worker. They are left out.
    failed: dict[str, str] = field(default_factory=dict)
    # With --tune, the tuner's own cache: in any other, its timings would overrule the rule's side.
    tuning_cache: str = ""
    # With --baseline, another build's library and a cache for it. It is then the only peer.
    baseline: tuple[str, str] | None = None


@dataclass
class Pace:
    """How the sides of a case are timed."""

    seconds: float  # that each is timed for, in each of its runs
    settle: float  # seconds of a sustained run before its timing starts
    alternate: bool  # replay by replay, so that all sides share one clock: quick, but not what a job sees


@dataclass
class Timing:
    """One way to compute a case: a time, or why there is none."""

    side: str
    is_peer: bool = False
    plan: str = ""
    us: float | None = None
    error: float | None = None
    failure: str = ""


@dataclass
class Result:
    set: str
    case: str
    timings: list[Timing]
    flops: float = 0
    bytes: float = 0

    @property
    def peer(self) -> Timing | None:
        """The fastest peer."""
        peers = (timing for timing in self.timings if timing.is_peer and timing.us)
        return min(peers, key=lambda timing: timing.us or 0, default=None)

    def speedup(self, side: str = RULE) -> float | None:
        us = next((timing.us for timing in self.timings if timing.side == side), None)
        return self.peer.us / us if us and self.peer and self.peer.us else None
