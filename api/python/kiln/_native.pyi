import builtins
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, final

from typing_extensions import Unpack

class _DLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

_Path: TypeAlias = str | os.PathLike[str]
_Sizes: TypeAlias = Sequence[int | str]
_Dims: TypeAlias = Mapping[str, int]
_Tensors: TypeAlias = list[Any] | tuple[_DLPack, ...] | dict[str, Any]

version: str

@final
class Value:
    """An input, a constant or the result of an op. It belongs to the graph that returned it."""

class _AttentionOptions(TypedDict, total=False):
    causal: str | None
    window: tuple[int, int]
    scale: float | None
    softcap: float
    lse_base2: bool
    dropout: float
    cu_seqlens_q: Value | None
    cu_seqlens_kv: Value | None
    seqlens_q: Value | None
    seqlens_kv: Value | None
    kv_starts: Value | None
    page_table: Value | None
    sinks: Value | None
    q_scale: Value | None
    k_scale: Value | None
    v_scale: Value | None
    qv: Value | None
    seed: Value | None
    bias: Value | None
    score_function: Value | None
    mask: Value | None
    mask_function: Value | None

@final
class Graph:
    """Tensors and the ops between them. Each method checks its rule at once, and raises InputError.

    A size is a number or a symbol. A dtype is a name such as "bf16", or a dtype of PyTorch or NumPy.
    """

    def __init__(self, name: str = "graph") -> None: ...
    @staticmethod
    def from_json(text: str, origin: str = "graph") -> Graph: ...
    @staticmethod
    def from_file(path: _Path) -> Graph: ...
    def to_json(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def tensor_names(self) -> list[str]:
        """In binding order: inputs, then outputs, as declared."""
    @property
    def dims(self) -> dict[str, list[int]]:
        """A copy of the values to warm for each symbol."""
    @property
    def symbols(self) -> list[str]:
        """Those of its shapes and strides."""
    def set_dims(self, symbol: str, values: Sequence[int]) -> None: ...
    def set_constraints(self, *, max_sms: int = 0, batch_invariant: bool = False) -> None:
        """Both are part of the plan key. A `max_sms` of 0 means all of them."""
    def input(
        self,
        name: str,
        dtype: object,
        shape: _Sizes,
        stride: _Sizes = (),
        *,
        align: int = 0,
        constant: bool = False,
    ) -> Value:
        """Strides count elements and default to row-major. `align` is in bytes."""
    def output(
        self,
        name: str,
        value: Value,
        dtype: object,
        stride: _Sizes = (),
        *,
        align: int = 0,
        alias: str | None = None,
    ) -> None:
        """`alias` names the input that it overwrites."""
    def constant(self, number: float) -> Value: ...
    def iota(self, shape: _Sizes, axis: int) -> Value:
        """Each element's index along `axis`, as an integer."""
    def reshape(self, x: Value, shape: _Sizes) -> Value:
        """One extent may be -1."""
    def transpose(self, x: Value, axes: Sequence[int]) -> Value: ...
    def slice(self, x: Value, axis: int, start: int = 0, stop: int = ..., step: int = 1) -> Value: ...
    def concat(self, parts: Sequence[Value], axis: int) -> Value: ...
    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        """As numpy.take, but an index outside the axis gives NaN, or -1 among integers."""
    def scatter(self, x: Value, indices: Value, updates: Value, axis: int) -> Value:
        """The input `x`, with `updates` where a gather would read. Its output must have the alias `x`."""
    def matmul(self, a: Value, b: Value, *, precision: Literal["f32", "tf32"] = "f32") -> Value: ...
    def grouped_matmul(self, a: Value, b: Value, offsets: Value, bias: Value | None = None) -> Value:
        """One GEMM for each group. The ranks of `a` and `b` choose the form."""
    def dequantize(
        self,
        data: Value,
        scales: Value,
        block: Sequence[int] = (),
        layout: Literal["linear", "swizzled"] = "linear",
    ) -> Value:
        """`block` is the extent that shares a scale on each axis. With none, the scales broadcast."""
    def quantize(
        self, x: Value, block: Sequence[int], dtype: object, scale_dtype: object
    ) -> tuple[Value, Value]:
        """Returns (data, scales)."""
    def pointwise(self, op: str, operands: Sequence[Value]) -> Value:
        """Any pointwise op, by its name in graph files."""
    def add(self, a: Value, b: Value) -> Value: ...
    def sub(self, a: Value, b: Value) -> Value: ...
    def mul(self, a: Value, b: Value) -> Value: ...
    def div(self, a: Value, b: Value) -> Value: ...
    def relu(self, x: Value) -> Value: ...
    def gelu(self, x: Value) -> Value: ...
    def silu(self, x: Value) -> Value: ...
    def select(self, condition: Value, a: Value, b: Value) -> Value: ...
    def cast(self, x: Value, dtype: object) -> Value: ...
    def call(self, name: str, operands: Sequence[Value], *, source: str = "", lto_ir: bytes = b"") -> Value:
        """Applies `float name(float, ...)`, which is given as CUDA source or else as LTO-IR."""
    def reduce(
        self,
        x: Value,
        kind: Literal["sum", "max", "amax", "min", "mean"],
        axes: Sequence[int] = (),
        *,
        keepdims: bool = False,
    ) -> Value:
        """No axes means all of them. They are dropped, or with `keepdims` get extent 1."""
    def score(self) -> Value:
        """The argument of a score function."""
    def score_index(self, axis: Literal["batch", "head", "query", "key", "diagonal"]) -> Value: ...
    def sdpa(
        self, q: Value, k: Value, v: Value, **options: Unpack[_AttentionOptions]
    ) -> tuple[Value, Value, Value]:
        """Returns (o, lse, probability_amax). What no output depends on is never computed."""
    def sdpa_backward(
        self,
        q: Value,
        k: Value,
        v: Value,
        o: Value,
        do: Value,
        lse: Value,
        *,
        deterministic: bool = False,
        **options: Unpack[_AttentionOptions],
    ) -> tuple[Value, ...]:
        """Returns (dq, dk, dv, dsinks), and with a bias dbias. `o` and `lse` are the results of sdpa."""
    def sdpa_merge(
        self, a: tuple[Value, Value], b: tuple[Value, Value], *, lse_base2: bool = False
    ) -> tuple[Value, Value]:
        """Joins two pairs (o, lse) over disjoint sets of keys."""

@final
class Launch:
    """A prepared parameter block."""

    def run(
        self, addresses: Sequence[int], stream: int = 0, workspace: int = 0, workspace_bytes: int = 0
    ) -> None:
        """Checks only the number and the alignment of the addresses."""
    def resize(self, dims: _Dims) -> None:
        """Changes some symbols and keeps the kernels."""
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def name(self) -> str: ...

@final
class Plan:
    """A graph that is ready to run. The first use of each bucket of sizes loads or compiles its kernels."""

    def execute(self, tensors: _Tensors, stream: int | None = None, workspace: _DLPack | None = None) -> None:
        """Checks the tensors, given in binding order or by name, and launches.

        With no `stream`, it uses PyTorch's current stream if the first tensor is PyTorch's, and otherwise
        the default stream.
        """
    def prepare(self, dims: _Dims = {}, device: int | None = None) -> Launch: ...
    def workspace_bytes(self, dims: _Dims = {}) -> int: ...
    def workspace_bytes_for(self, tensors: _Tensors) -> int: ...
    def max_workspace_bytes(self, dims: _Dims) -> int:
        """Enough for all sizes up to `dims`."""
    @property
    def graph(self) -> Graph: ...

@final
class KernelInfo:
    key: str
    bytes: int
    registers: int
    spill_bytes: int
    dynamic_smem: int

@final
class PlanInfo:
    key: str
    name: str
    plan: str
    gpu: str
    sizes: str
    time_us: float | None
    tflops: float | None
    margin: float | None
    stale: bool
    pinned: bool
    kernels: list[KernelInfo]

@final
class PinInfo:
    key: str
    name: str
    plan: str
    gpu: str
    sizes: str
    fault: str

@final
class WarmResult:
    compiled: int
    hits: int
    timed: int
    plans: list[PlanInfo]

@final
class Candidate:
    plan: str
    launches: int

@final
class Declined:
    engine: str
    reason: str

@final
class Explanation:
    plans: list[Candidate]
    declined: list[Declined]

@final
class Counters:
    hits: int
    misses: int
    compiles: int

@final
class Session:
    """Makes plans, and looks after the cache. What is left None comes from the environment."""

    def __init__(
        self,
        cache_dir: _Path | None = None,
        *,
        gpu: str | None = None,
        mode: Literal["own", "best", "fallback"] | None = None,
        compile: bool | None = None,
        log_level: Literal["debug", "info", "warning", "error", "off"] | None = None,
        log_sink: Callable[[str, str], object] | None = None,
    ) -> None: ...
    def plan(self, graph: Graph, name: str | None = None) -> Plan:
        """`name` forces a plan, "engine[knob=value,...]", for all sizes."""
    def warm(
        self,
        graphs: Sequence[Graph],
        dims: Mapping[str, Sequence[int]] = {},
        *,
        ranges: Mapping[str, tuple[int, int]] = {},
        jobs: int = 0,
        progress: Callable[[PlanInfo, int, int], object] | None = None,
    ) -> WarmResult:
        """Compiles into the cache. `progress` gets each plan, the number done and the total."""
    def tune(
        self,
        graphs: Sequence[Graph],
        dims: Mapping[str, Sequence[int]] = {},
        *,
        ranges: Mapping[str, tuple[int, int]] = {},
        jobs: int = 0,
        progress: Callable[[PlanInfo, int, int], object] | None = None,
        candidates: int = 8,
        budget: timedelta | float = 0.2,
    ) -> WarmResult:
        """As `warm`, but times each bucket's candidates for `budget` seconds, and stores the fastest."""
    def pin(self, graph: Graph, plan: str) -> builtins.list[PinInfo]:
        """Makes `plan` the choice for each bucket that the graph's dims fall in."""
    def pins(self) -> builtins.list[PinInfo]: ...
    def unpin(self, keys: Sequence[str]) -> int: ...
    def list(self) -> builtins.list[PlanInfo]: ...
    def clear(
        self,
        keys: Sequence[str] = (),
        *,
        all: bool = False,
        stale: bool = False,
        older_than: timedelta | None = None,
    ) -> int:
        """Removes the plans that match any argument, and returns their number."""
    def explain(self, graph: Graph, dims: _Dims = {}) -> Explanation:
        """Ranks the plans for these sizes, and compiles nothing."""
    def counters(self) -> Counters: ...

# Private to the package.

def add_library_folder(folder: _Path, /) -> None: ...
@final
class Form:
    dtype: str
    unit_axis: int
    align: int

@final
class TorchHost:
    def __init__(self) -> None: ...
    def session(self) -> Session: ...
    def set_session(self, session: Session, /) -> None: ...
    def set_constraints(self, max_sms: int, batch_invariant: bool, /) -> None: ...
    def warming_session(self, gpu: str, /) -> Session: ...
    @staticmethod
    def has_wgmma(session: Session, /) -> bool: ...
    def run_formula(
        self, key: str, tensors: tuple[object, ...], ranks: bytes, build: Callable[..., Graph], /
    ) -> None: ...
    def start_recording(self) -> None: ...
    def stop_recording(self) -> list[Graph]: ...
    def route(self, arguments: tuple[object, ...], /) -> int:
        """0 for the dispatcher, 1 for autograd, and 2 for a bare launch."""
    def is_eager(self, tensors: Sequence[object], /) -> bool: ...
    def try_linear(self, *arguments: object) -> Any: ...
    def linear(self, *arguments: object) -> None: ...
    def weight_gradient(self, *arguments: object) -> None: ...
    def scaled_linear(self, *arguments: object) -> str | None: ...
    def grouped_gradient(self, *arguments: object) -> None: ...
    def quantize(self, *arguments: object) -> None: ...
    def attention(self, *arguments: object) -> bool: ...
    def attention_backward(self, *arguments: object) -> None: ...
    def merge_attention(self, *arguments: object) -> None: ...
