"""kiln.torch.scaled_linear and quantize against PyTorch in f32."""

import pytest
from narrow import E2M1, E4M3, E5M2, E8M0, operand, spread, swizzled
from tensors import assert_close, assert_inductor_compiles_once, randn, torch

import kiln
import kiln.torch
from kiln.torch import quantize, scaled_linear

F = torch.nn.functional
pytestmark = pytest.mark.gpu

M, N, K = 200, 256, 384


def as_is(scale):
    return scale


def column_major(scale):
    return scale.t().contiguous().t()


@pytest.mark.parametrize(
    ("x_form", "w_form", "lay_out"),
    [
        pytest.param([(0, 0)], [(0, 0)], torch.squeeze, id="by tensor"),
        pytest.param([(1, 0), E5M2], [(1, 0)], as_is, id="by row, mixed"),
        pytest.param([(1, 0)], [(1, 0)], torch.squeeze, id="by row, flat"),
        pytest.param([(1, 128)], [(128, 128)], as_is, id="1x128 by 128x128"),
        pytest.param([(1, 128)], [(128, 128)], column_major, id="column-major"),
        pytest.param([(1, 128)], [(1, 128)], as_is, id="1x128 by 1x128"),
        pytest.param([(128, 128)], [(1, 128)], as_is, id="128x128 by 1x128"),
        pytest.param([(1, 32), E4M3, E8M0], [(1, 32), E4M3, E8M0], as_is, id="MXFP8"),
        pytest.param([(1, 32), E4M3, E8M0], [(1, 32), E4M3, E8M0], swizzled, id="MXFP8 swizzled"),
        pytest.param([(1, 32), E2M1, E8M0], [(1, 32), E2M1, E8M0], as_is, id="MXFP4"),
        pytest.param([(1, 16), E2M1, E4M3], [(1, 16), E2M1, E4M3], swizzled, id="NVFP4 swizzled"),
    ],
)
def test_each_recipe(x_form, w_form, lay_out):
    w, bias = operand((N, K), *w_form), randn(N) * 20
    for rows in (M, 3):
        x = operand((rows, K), *x_form)
        y = scaled_linear(x.data, w.data, lay_out(x.scale), lay_out(w.scale), bias)
        assert y.dtype == torch.bfloat16
        assert_close(y, F.linear(x.real, w.real, bias.float()))


def test_wide_rows_against_mxfp4_in_either_spelling():
    w = operand((N, K), (1, 32), E2M1, E8M0)
    for x in (randn(16, K), randn(2, 100, K), randn(K), randn(0, K)):
        y = scaled_linear(x, w.data, None, w.scale)
        assert_close(y, F.linear(x.float(), w.real))
        assert torch.equal(scaled_linear(x, w.data.view(torch.uint8), None, w.scale.view(torch.uint8)), y)


def test_nvfp4_with_a_scale_for_the_tensor():
    x, w = randn(16, K, dtype=torch.float16), operand((N, K), (1, 16), E2M1, E4M3)
    whole = torch.full((), 0.03, device=x.device)
    assert_close(scaled_linear(x, w.data, None, (w.scale, whole)), F.linear(x.float(), w.real * whole))


def test_scales_by_row_that_could_be_blocks():
    x, w = (torch.ones(rows, 4096, device="cuda").to(E4M3) for rows in (16, 32))
    x_scale, w_scale = torch.ones(16, 1, device="cuda"), torch.arange(1.0, 33, device="cuda")[None]
    y = scaled_linear(x, w, x_scale, w_scale, out_dtype=torch.float32)
    assert torch.equal(y, 4096 * w_scale.expand(16, 32))
    y = scaled_linear(x, w, x_scale, w_scale, out_dtype=torch.float32, w_recipe="128x128")
    assert (y == 128 * w_scale.sum()).all()


def test_swizzled_scales_in_the_shape_of_linear_ones():
    x, w = randn(M, K), operand((N, K), (1, 32), E4M3, E8M0)
    y = scaled_linear(x, w.data, None, swizzled(w.scale).view(w.scale.shape), w_recipe="1x32_swizzled")
    assert_close(y, F.linear(x.float(), w.real))


def test_a_gate_that_ends_within_a_block():
    x, w = operand((M, K), (1, 128)), operand((384, K), (128, 128))
    gate, up = F.linear(x.real, w.real).chunk(2, -1)
    assert_close(scaled_linear(x.data, w.data, x.scale, w.scale, gated=True), gate * up)


def test_a_gate_on_quantised_rows():
    data, scale = quantize(randn(2, 100, K) / K**0.5)
    w, bias = operand((N, K), (128, 128)), randn(N)
    y = scaled_linear(
        data, w.data, scale, w.scale, bias, activation="silu", gated=True, out_dtype=torch.float32
    )
    gate, up = F.linear(data.float() * spread(scale, (1, 128), data.shape), w.real, bias.float()).chunk(2, -1)
    assert_close(y, F.silu(gate) * up)


@pytest.mark.parametrize(
    ("shape", "block", "scale_dtype"),
    [
        ((2, 50, 200), (1, 128), torch.float32),
        ((M, K), (1, 0), torch.float32),
        ((M, K), (0, 0), torch.float32),
        ((M, K), (32, 1), E8M0),
        ((3, M, K), (128, 128), torch.float32),
    ],
)
def test_quantize_uses_the_range_and_is_within_half_a_step(shape, block, scale_dtype):
    x = randn(*shape)
    data, scale = quantize(x, block, scale_dtype=scale_dtype)
    each = spread(scale, block, shape)
    assert ((data.float() - x / each).abs() <= (x / each).abs() / 16 * 1.001 + 2**-10).all()
    window = [extent or size for extent, size in zip(block, shape[-2:], strict=True)]
    largest = F.max_pool2d(data.float().abs().view(-1, *shape[-2:]), window, ceil_mode=True)
    assert largest.min() >= (224 if scale_dtype == E8M0 else 448)


def test_a_block_of_zeros_gives_exactly_zero():
    data, scale = quantize(randn(M, K) * 0)
    w = operand((N, K), (128, 128))
    assert (scale > 0).all()
    assert not scaled_linear(data, w.data, scale, w.scale).any()


def test_bad_tensors_are_refused():
    x, w = operand((M, K), (1, 128)), operand((N, K), (128, 128))
    with pytest.raises(ValueError, match=r"w_scale: the shape is \[3, 2\].* \[2, 3\] for 128x128"):
        scaled_linear(x.data, w.data, x.scale, w.scale.t())
    packed = operand((N, K), (1, 32), E2M1, E8M0)
    with pytest.raises(ValueError, match="w: its pairs of e2m1 lie along axis 1"):
        scaled_linear(randn(M, K), column_major(packed.data.view(torch.uint8)), None, packed.scale)


def test_inductor_with_a_symbolic_token_count():
    w = operand((N, K), (128, 128))

    def layer(x):
        data, scale = quantize(x)
        return scaled_linear(data, w.data, scale, w.scale)

    assert_inductor_compiles_once(layer, [randn(M, K), randn(M - 8, K)])


def test_a_plan_takes_packed_tensors():
    graph = kiln.Graph()
    data = graph.input("data", E2M1, [K, "n"], [1, K])
    scale = graph.input("scale", E8M0, [K // 32, "n"], [1, K // 32])
    graph.output("y", graph.dequantize(data, scale, [32, 1]), "f32")
    plan, w = kiln.torch.session().plan(graph), operand((N, K), (1, 32), E2M1, E8M0)
    for tensors in (w[:2], [each.view(torch.uint8) for each in w[:2]]):
        y = w.real.new_empty(K, N)
        plan.execute([*(each.t() for each in tensors), y])
        assert torch.equal(y, w.real.t())
