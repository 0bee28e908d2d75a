"""Finds out what a module computes, in training and in evaluation. Its name counts for nothing."""

import dis
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def _stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy, whose `forward` can be run with no effect on the module."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


# Modules that only call their children are run on symbols.


class Symbol:
    """An op and its operands. Whatever else a tensor can do raises."""

    def __init__(self, op: str, *operands: Any) -> None:
        self.op, self.operands = op, operands

    def __add__(self, other: Any) -> "Symbol":
        return Symbol("+", *sorted((self, other), key=repr))

    def __mul__(self, other: Any) -> "Symbol":
        return Symbol("*", *sorted((self, other), key=repr))

    def chunk(self, chunks: int, dim: int) -> tuple["Symbol", ...]:
        return tuple(Symbol(f"chunk {i} of {chunks} on {dim}", self) for i in range(chunks))

    def __bool__(self) -> bool:
        raise TypeError("the module branches on a tensor")

    def __repr__(self) -> str:
        return f"{self.op}{self.operands}"


def _trace(module: nn.Module, training: bool, **keywords: Any) -> tuple[str, list[str], dict[str, Any]]:
    """The result, the children in the order of their calls, and the keywords of the one that got any."""
    calls: list[str] = []
    passed_on: dict[str, Any] = {}

    def child(name: str) -> Callable[..., Any]:
        def call(hidden_states: Symbol, **others: Any) -> Any:
            calls.append(name)
            passed_on.update(others)
            return (Symbol(f"{name}[0]", hidden_states), None) if others else Symbol(name, hidden_states)

        return call

    copy = _stand_in(module, training=training, _modules={name: child(name) for name in module._modules})
    return repr(type(module).forward(copy, Symbol("x"), **keywords)), calls, passed_on


def _in_both_modes(recognize: Callable[[bool], Any]) -> Any:
    with suppress(Exception):  # whatever cannot be run so is not one of the known formulas
        found = recognize(False)
        return found if found == recognize(True) else None
    return None


class GatedMlp(NamedTuple):
    """The names of its children. One layer may make both the gate and `up`, in that order."""

    gate: str
    up: str
    activation: str
    down: str


def gated_mlp(module: nn.Module) -> GatedMlp | None:
    def recognize(training: bool) -> GatedMlp | None:
        result, calls, _ = _trace(module, training)
        (activation,) = (name for name in calls if type(module._modules[name]) in ACTIVATIONS)
        *projections, down = (name for name in calls if name != activation)
        for first, second in (projections[0], projections[-1]), (projections[-1], projections[0]):
            gate, up = Symbol(first, Symbol("x")), Symbol(second, Symbol("x"))
            gate, up = gate.chunk(2, -1) if first == second else (gate, up)
            if len(projections) <= 2 and result == repr(Symbol(down, Symbol(activation, gate) * up)):
                return GatedMlp(first, second, activation, down)
        return None

    is_candidate = (
        len(module._modules) in (3, 4) and len(inspect.signature(type(module).forward).parameters) == 2
    )
    return _in_both_modes(recognize) if is_candidate else None


class DecoderLayer(NamedTuple):
    """The names of its children, and the keywords that attention gets where the layer is not given them."""

    first_norm: str
    attention: str
    second_norm: str
    mlp: str
    defaults: dict[str, Any]


def decoder_layer(module: nn.Module) -> DecoderLayer | None:
    """h = x + attention(norm(x), **keywords)[0], and then h + mlp(norm(h))."""

    def trace(training: bool, keywords: dict[str, Any]) -> DecoderLayer | None:
        result, (first, attention, second, mlp), passed_on = _trace(module, training, **keywords)
        h = Symbol("x") + Symbol(f"{attention}[0]", Symbol(first, Symbol("x")))
        is_faithful = all(passed_on.pop(name) is value for name, value in keywords.items())
        is_known = is_faithful and result == repr(h + Symbol(mlp, Symbol(second, h)))
        return DecoderLayer(first, attention, second, mlp, passed_on) if is_known else None

    def recognize(training: bool) -> DecoderLayer | None:
        _, _, *named, _ = inspect.signature(type(module).forward).parameters
        given = trace(training, {name: Symbol(name) for name in [*named, "any_other"]})
        bare = trace(training, {"any_other": Symbol("any_other")})
        return bare if given and bare and given == bare._replace(defaults={}) else None

    takes_hidden_states = (
        len(module._modules) >= 4 and "hidden_states" in inspect.signature(type(module).forward).parameters
    )
    return _in_both_modes(recognize) if takes_hidden_states else None


def only_calls(method: Any, children: Collection[str]) -> bool:
    """Whether a stand-in for `self` will do: it sets no attribute, and only calls these children."""
    return "__class__" not in method.__code__.co_freevars and not any(
        step.opname in ("STORE_ATTR", "DELETE_ATTR")
        or step.argval in ("setattr", "isinstance", "type")
        or (step.argval in children and step.opname != "LOAD_METHOD" and "NULL|self" not in step.argrepr)
        for step in dis.get_instructions(method.__code__)
    )


def counts_positions(model: nn.Module) -> bool:
    """Whether it numbers the tokens where it is given no positions, and only causal masks read padding."""
    forward = inspect.unwrap(type(model).forward)
    names = set(forward.__code__.co_names)
    masks = {name for name in names if "mask" in name}
    arguments = ["self", "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds"]
    return (
        {"arange", "rotary_emb"} <= names
        and bool(masks)
        and masks <= {"create_causal_mask", "create_sliding_window_causal_mask"}
        and list(inspect.signature(forward).parameters)[:6] == arguments
    )


# Modules and functions that compute by themselves are run on random numbers.


def _agrees(
    theirs: Callable[..., Any], ours: Callable[..., Any], *shapes: tuple[int, ...], scale: Tensor | float = 1
) -> bool:
    """In their results' values, dtypes and gradients. `scale` multiplies the first operand."""
    generator = torch.Generator().manual_seed(0)
    operands = [
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) for shape in shapes
    ]
    operands = [x.requires_grad_() for x in (operands[0] * scale, *operands[1:])]

    def outcome(function: Callable[..., Any]) -> list[Tensor]:
        result = function(*operands)
        results = list(result) if isinstance(result, tuple) else [result]
        return [*results, *torch.autograd.grad(sum(y.sin().sum() for y in results), operands)]

    halves = theirs(*(x.detach().bfloat16() for x in operands))
    return all(
        y.dtype == torch.bfloat16 for y in (halves if isinstance(halves, tuple) else [halves])
    ) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4 * b.abs().max().item())
        for a, b in zip(outcome(theirs), outcome(ours), strict=True)
    )


def _probe(recognize: Callable[[bool], Any]) -> Any:
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), torch.random.fork_rng([]):
        return _in_both_modes(recognize)


class Norm(NamedTuple):
    eps: str  # the name of the attribute
    centered: bool
    offset: float  # of the weight


def norm(module: nn.Module) -> Norm | None:
    parameters = {name: x for name, x in module._parameters.items() if x is not None}
    if module._modules or "weight" not in parameters or not set(parameters) <= {"weight", "bias"}:
        return None
    shape = tuple(parameters["weight"].shape)
    names = [name for name, value in vars(module).items() if "eps" in name and type(value) is float]
    if len(shape) != 1 or len(names) != 1:
        return None

    def recognize(training: bool) -> Norm | None:
        def theirs(x: Tensor, *values: Tensor) -> Any:
            own = module._parameters | dict(zip(parameters, values, strict=True))
            return type(module).forward(_stand_in(module, training=training, _parameters=own), x)

        def matches(found: Norm) -> bool:
            def ours(x: Tensor, *values: Tensor) -> Tensor:
                given = dict(zip(parameters, values, strict=True))
                unit = (F.layer_norm if found.centered else F.rms_norm)(
                    x, shape, eps=getattr(module, found.eps)
                )
                return unit * (given["weight"] + found.offset) + given.get("bias", 0)

            # Tiny rows show where eps goes, and huge ones any clamp. No other axis has the row's length.
            scale = torch.tensor([1e-3, 1, 1e6])[:, None]
            return _agrees(theirs, ours, (2, 3, *shape), *[shape] * len(parameters), scale=scale)

        forms = (Norm(names[0], centered, offset) for centered in (False, True) for offset in (0.0, 1.0))
        return next(filter(matches, forms), None)

    return _probe(recognize)


def is_half_rotation(function: Callable[..., Any]) -> bool:
    """Whether it is `(q, k, cos, sin)` on [batch, heads, seq, dim], and pairs the two halves of a head."""

    def ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            x * cos[:, None] + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin[:, None] for x in (q, k)
        )

    return bool(_probe(lambda _: _agrees(function, ours, (2, 6, 5, 8), (2, 3, 5, 8), (2, 5, 8), (2, 5, 8))))


def is_rotary_embedding(module: nn.Module) -> bool:
    """Whether it gives the tables for a half rotation, from frequencies that do not follow the positions."""
    kind, frequencies = vars(module).get("rope_type"), module._buffers.get("inv_freq")
    if not isinstance(kind, str) or "dynamic" in kind or kind == "longrope" or frequencies is None:
        return False
    if list(inspect.signature(type(module).forward).parameters) != ["self", "x", "position_ids"]:
        return False

    def recognize(training: bool) -> bool:
        own, positions = 1 / torch.arange(1.0, len(frequencies) + 1), torch.arange(10).view(2, 5) ** 3
        copy = _stand_in(module, training=training, _buffers={"inv_freq": own}, attention_scaling=0.5)
        angles = (positions[..., None] * own).repeat(1, 1, 2)
        tables = type(module).forward(copy, torch.zeros(2, 5, 8, dtype=torch.float16), positions)
        return all(
            (table.dtype, table.shape) == (torch.float16, angles.shape)
            and torch.allclose(table.float(), 0.5 * function(angles), atol=1e-3)
            for table, function in zip(tables, (torch.cos, torch.sin), strict=True)
        )

    return frequencies.dim() == 1 and "attention_scaling" in vars(module) and bool(_probe(recognize))


def experts_activation(module: nn.Module) -> str | None:
    """Of experts that follow transformers' ExpertsInterface, in its default layout."""
    layout = [vars(module).get(name) for name in ("has_gate", "has_bias", "is_transposed", "is_concatenated")]
    if layout != [True, False, False, True] or set(module._parameters) != {"gate_up_proj", "down_proj"}:
        return None
    activation = ACTIVATIONS.get(type(module._modules.get("act_fn")))

    def recognize(training: bool) -> str | None:
        copy = _stand_in(module, training=training)

        def ours(z: Tensor) -> Tensor:
            return copy.act_fn.forward(z[:, :8]) * z[:, 8:]

        return (
            activation
            if _agrees(copy._apply_gate, ours, (3, 16), scale=torch.tensor([[1], [30], [300]]))
            else None
        )

    return _probe(recognize)
