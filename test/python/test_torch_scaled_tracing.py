"""The scaled and grouped ops on meta tensors: argument errors, shapes and torch.compile."""

import narrow
import plain
import pytest
from narrow import E2M1, E4M3, E8M0
from tensors import described, meta, torch

from kiln.torch import grouped_linear, quantize, scaled_linear
from kiln.torch._scaled import _by_row

ONE = meta(dtype=torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"w": meta(16, 64)}, TypeError, "w: the dtype is torch.bfloat16"),
        ({"w": meta(16, 64, dtype=E2M1)}, ValueError, r"w: .* must be \[n, 64 / 2\]"),
        ({"x": meta(4, 64)}, TypeError, "x_scale: only FP8 and FP4 take a scale"),
        ({"w": meta(16, 32, dtype=torch.uint8), "w_scale": None}, TypeError, "w_scale: .* needs a scale"),
        ({"w_scale": 0.5}, TypeError, "w_scale: expected a tensor, not float"),
        ({"w_scale": (ONE, torch.ones(()))}, ValueError, "w_scale: it is on cpu"),
        ({"bias": meta(8)}, ValueError, r"bias: .* must be \[16\]"),
        ({"w": meta(15, 64, dtype=E4M3), "gated": True}, ValueError, "two halves, but n is 15"),
        ({"w_recipe": "rows"}, ValueError, "w_recipe: 'rows' is not one of None, 'tensor', 'row'"),
        ({"x_scale": None, "x_recipe": "row"}, TypeError, "x_recipe: .* there is no x_scale"),
        ({"out_dtype": E4M3}, ValueError, "out_dtype: torch.float8_e4m3fn is not one of"),
    ],
)
def test_scaled_linear_names_the_wrong_argument(change, error, words):
    arguments = {"x": meta(4, 64, dtype=E4M3), "w": meta(16, 64, dtype=E4M3), "x_scale": ONE, "w_scale": ONE}
    with pytest.raises(error, match=words):
        scaled_linear(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": meta(8)}, ValueError, r"x: .* must be \[m, k\] or \[g, m, k\]"),
        ({"x": meta(2, 4, 8)}, ValueError, r"x: .* must be \[3, m, k\]"),
        ({"x": meta(3, 4, 8)}, ValueError, r"offsets: .* must be \[3\]"),
        ({"w": meta(16, 8)}, ValueError, r"w: .* must be \[g, n, 8\]"),
        ({"w": meta(3, 16, 8, dtype=torch.float16)}, TypeError, "w: the dtype"),
        ({"offsets": meta(3, dtype=torch.int32)}, ValueError, r"offsets: .* must be \[4\]"),
        ({"offsets": meta(4, dtype=torch.int64)}, TypeError, "offsets: .* must be torch.int32"),
        ({"bias": meta(16)}, ValueError, r"bias: .* must be \[3, 16\]"),
    ],
)
def test_grouped_linear_names_the_wrong_argument(change, error, words):
    with pytest.raises(error, match=words):
        grouped_linear(
            **{"x": meta(4, 8), "w": meta(3, 16, 8), "offsets": meta(4, dtype=torch.int32)} | change
        )


@pytest.mark.parametrize(
    ("shape", "block", "scales"),
    [((200,), (1, 128), (2,)), ((2, 5, 200), (1, 0), (2, 5, 1)), ((3, 130, 256), (128, 128), (3, 2, 2))],
)
def test_quantize_has_a_scale_for_each_block(shape, block, scales):
    results = quantize(meta(*shape, grad=True), block, scale_dtype=E8M0)
    assert described(results) == [(shape, E4M3), (scales, E8M0)]
    assert not any(result.requires_grad for result in results)
    with pytest.raises(ValueError, match="block: expected two integers"):
        quantize(meta(*shape), 128)


@pytest.mark.parametrize(("lead", "entries"), [((5,), 4), ((3, 5), 3)])
def test_grouped_linear_has_first_and_second_derivatives(lead, entries):
    x, w, bias = inputs = [meta(*shape, grad=True) for shape in ((*lead, 8), (3, 32, 8), (3, 32))]
    y = grouped_linear(x, w, meta(entries, dtype=torch.int32), bias, activation="gelu", gated=True)
    assert y.shape == (*lead, 16)
    gradients = torch.autograd.grad(y.sum(), inputs, create_graph=True)
    assert described(gradients) == described(inputs)
    assert described(torch.autograd.grad(gradients[1].sum(), inputs)) == described(inputs)


@pytest.mark.parametrize("groups", [(), (2,)])
@pytest.mark.parametrize(("recipe", "scale_dtype"), [("128x128", E8M0), ("1x16_swizzled", E4M3)])
def test_scales_that_a_gate_would_cut_are_given_to_each_row(recipe, scale_dtype, groups):
    w = torch.ones(*groups, 200, 272).to(E4M3)
    block = narrow.BLOCKS[recipe.removesuffix("_swizzled")]
    scale = narrow.block_maxima(torch.randn(w.shape), block).pow(4).to(scale_dtype)
    given = narrow.swizzled(scale) if "swizzled" in recipe else scale
    assert torch.equal(plain.dequantize(w, *_by_row(w, given, recipe)), narrow.spread(scale, block, w.shape))


def test_narrow_weights_have_no_backward_pass():
    x, w = meta(4, 64, grad=True), meta(1, 16, 64, dtype=E4M3)
    for y in (
        scaled_linear(x, w[0], None, ONE),
        grouped_linear(x, w, meta(2, dtype=torch.int32), w_scale=ONE),
    ):
        with pytest.raises(NotImplementedError, match="FP8 or FP4 weights has no backward pass"):
            y.sum().backward()


def test_one_compiled_graph_serves_every_token_count():
    from torch._dynamo.testing import CompileCounterWithBackend

    offsets, experts = meta(4, dtype=torch.int32), meta(3, 128, 256, grad=True)
    w, w_scale = meta(512, 128, dtype=E4M3), meta(4, 1, dtype=torch.float32)
    packed, packed_scale = meta(3, 256, 128, dtype=torch.uint8), meta(3, 256, 8, dtype=torch.uint8)

    def block(x):
        data, scale = quantize(x)
        rows = scaled_linear(data, w, scale, w_scale, activation="silu", gated=True).flatten(0, 1)
        hidden = grouped_linear(rows, packed, offsets, w_scale=packed_scale)
        return grouped_linear(hidden, experts, offsets, activation="gelu_tanh")

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (5, 17, 300):
        y = compiled(meta(2, tokens, 128))
        assert described([y]) == [((2 * tokens, 128), torch.bfloat16)]
        assert torch.autograd.grad(y.sum(), experts)[0].shape == experts.shape
    assert backend.frame_count == 1
