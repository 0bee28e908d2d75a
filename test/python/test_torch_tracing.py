"""kiln.torch on meta tensors: argument errors, shapes, gradients' shapes and torch.compile."""

import plain
import pytest
from tensors import described, meta, torch

import kiln
from kiln.torch import attention, gated_linear, linear, merge_attention
from kiln.torch._activations import ACTIVATIONS
from kiln.torch._attention import _read_window


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.zeros(4, 8)}, ValueError, "x: it is on cpu, but must be on a CUDA device"),
        ({"x": [1.0]}, TypeError, "x: expected a tensor, not list"),
        ({"x": meta(4, 8, dtype=torch.float64)}, TypeError, "x: the dtype is torch.float64"),
        ({"x": meta()}, ValueError, r"x: the shape is \[\]"),
        ({"w": None}, TypeError, "w: expected a tensor"),
        ({"w": torch.zeros(16, 8, dtype=torch.bfloat16)}, ValueError, "w: it is on cpu, but must be on meta"),
        ({"w": meta(16, 8, dtype=torch.float16)}, TypeError, "w: .* must be torch.bfloat16"),
        ({"w": meta(8, 16)}, ValueError, r"w: the shape is \[8, 16\], but must be \[n, 8\]"),
        ({"bias": meta(8)}, ValueError, r"bias: the shape is \[8\], but must be \[16\]"),
        ({"residual": meta(16)}, ValueError, r"residual: .* must be \[4, 16\]"),
        ({"out": meta(4, 8)}, ValueError, r"out: .* must be \[4, 16\]"),
        ({"activation": "swish"}, ValueError, "activation: 'swish' is not one of None, 'relu'"),
        ({"activation": ""}, ValueError, "activation: '' is not one of"),
        ({"constant": "yes"}, ValueError, "constant: 'yes'"),
    ],
)
def test_linear_names_the_wrong_argument(change, error, words):
    with pytest.raises(error, match=words):
        linear(**{"x": meta(4, 8), "w": meta(16, 8)} | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": meta(2, 5, 4, 64, dtype=torch.float32)}, TypeError, "q: the dtype is torch.float32"),
        ({"q": meta(5, 4, 64)}, ValueError, "q: .* without cu_seqlens_q"),
        ({"k": meta(2, 7, 2, 32)}, ValueError, "k: the head size is 32, but that of q is 64"),
        ({"v": meta(2, 8, 2, 64)}, ValueError, "v: .* must start like that of k"),
        ({"causal": True}, ValueError, "causal: True is not one of None, 'top_left', 'bottom_right'"),
        ({"window": 128}, TypeError, "window: expected two integers"),
        ({"scale": meta()}, TypeError, "scale: expected a number"),
        ({"lse_base": 10}, ValueError, "lse_base: 10"),
        ({"seqlens_kv": meta(2, dtype=torch.int64)}, TypeError, "seqlens_kv: .* must be torch.int32"),
        ({"out": meta(2, 5, 4, 32)}, ValueError, r"out: .* must be \[2, 5, 4, 64\]"),
    ],
)
def test_attention_names_the_wrong_argument(change, error, words):
    with pytest.raises(error, match=words):
        attention(**{"q": meta(2, 5, 4, 64), "k": meta(2, 7, 2, 64), "v": meta(2, 7, 2, 64)} | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.zeros(4, 8)}, ValueError, "x: it is on cpu"),
        ({"w_gate": None}, TypeError, "w_gate: expected a tensor"),
        ({"w_gate": meta(8, 16)}, ValueError, r"w_gate: the shape is \[8, 16\], but must be \[n, 8\]"),
        ({"w_up": None}, TypeError, "w_up: expected a tensor"),
        ({"w_up": meta(16, 8, dtype=torch.float16)}, TypeError, "w_up: .* must be torch.bfloat16"),
        ({"w_up": meta(32, 8)}, ValueError, r"w_up: the shape is \[32, 8\], but must be \[16, 8\]"),
        ({"activation": "swiglu"}, ValueError, "activation: 'swiglu' is not one of"),
    ],
)
def test_gated_linear_names_the_wrong_argument(change, error, words):
    with pytest.raises(error, match=words):
        gated_linear(**{"x": meta(4, 8), "w_gate": meta(16, 8), "w_up": meta(16, 8)} | change)


@pytest.mark.parametrize("activation", ["silu", None])
@pytest.mark.parametrize("lead", [(), (0,), (2, 3)])
def test_gated_linear_and_its_gradients_have_the_right_shapes(lead, activation):
    inputs = [meta(*shape, grad=True) for shape in ((*lead, 8), (16, 8), (16, 8))]
    y = gated_linear(*inputs, activation)
    assert y.shape == (*lead, 16)
    assert described(torch.autograd.grad(y.sum(), inputs)) == described(inputs)


@pytest.mark.parametrize("lead", [(), (0,), (4,), (2, 3)])
def test_linear_and_its_gradients_have_the_right_shapes(lead):
    x, w, bias, residual = inputs = [
        meta(*shape, grad=True) for shape in ((*lead, 8), (16, 8), (16,), (*lead, 16))
    ]
    y = linear(x, w, bias, "gelu", residual)
    assert y.shape == (*lead, 16)
    assert described(torch.autograd.grad(y.sum(), inputs)) == described(inputs)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_an_op_of_kilns_and_has_its_own_derivative(name):
    graph = kiln.Graph()
    graph.pointwise(name or "identity", [graph.input("z", "f32", [1])])
    z = torch.linspace(-3, 3, 13, dtype=torch.float64, requires_grad=True)
    y, dy = plain.activate(name, z), z.detach().cos()
    torch.testing.assert_close(ACTIVATIONS[name].forward(z), y)
    torch.testing.assert_close(ACTIVATIONS[name].backward(dy, z), torch.autograd.grad(y, z, dy)[0])


def test_attention_returns_what_was_asked_for():
    q, k, v = (
        meta(9, heads, size, dtype=torch.float8_e4m3fn) for heads, size in ((4, 192), (2, 192), (2, 128))
    )
    bounds = meta(3, dtype=torch.int32)
    results = attention(q, k, v, return_lse=True, return_amax=True, cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    scalar = ((), torch.float32)
    assert described(results) == [((9, 4, 128), torch.bfloat16), ((4, 9), torch.float32), scalar, scalar]
    o, lse = results[:2]
    assert described(merge_attention(o, lse, o, lse)) == described([o, lse])
    with pytest.raises(ValueError, match=r"lse_b: .* must be \[4, 9\]"):
        merge_attention(o, lse, o, lse.t())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lead", [(2, 5), (9,)])
def test_attention_has_a_gradient_for_each_operand_and_the_sinks(lead, compiled):
    inputs = [meta(*lead, *shape, grad=True) for shape in ((4, 192), (2, 192), (2, 128))]
    inputs.append(meta(4, dtype=torch.float32, grad=True))
    bounds = meta(3, dtype=torch.int32) if len(lead) == 1 else None

    def attend(q, k, v, sinks):
        packing = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        return attention(q, k, v, sinks=sinks, out_dtype=torch.float32, return_amax=True, **packing)

    run = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else attend
    o, o_amax, _ = run(*inputs)
    assert not o_amax.requires_grad
    assert described(torch.autograd.grad(o.sum(), inputs)) == described(inputs)


def test_what_has_no_backward_says_so():
    q = meta(1, 5, 2, 64, grad=True)
    with pytest.raises(NotImplementedError, match="qv has no backward pass"):
        attention(q, q, q, qv=q).sum().backward()
    with pytest.raises(NotImplementedError, match="unpacked keys has no backward pass"):
        attention(q[0], q, q, cu_seqlens_q=meta(2, dtype=torch.int32)).sum().backward()
    o, lse = attention(q, q, q, return_lse=True)
    with pytest.raises(NotImplementedError, match="merge_attention has no backward pass"):
        merge_attention(o, lse, o, lse)[0].sum().backward()


def test_torch_func_differentiates_the_ops():
    def loss(w, x):
        heads = gated_linear(linear(x, w, activation="gelu"), w, w).unflatten(-1, (2, 64))
        return attention(heads, heads, heads).sum()

    inputs = meta(128, 128), meta(3, 5, 128)
    assert described(torch.func.grad(loss, (0, 1))(*inputs)) == described(inputs)


def test_an_f32_residual_stays_f32():
    inputs = meta(4, 8, grad=True), meta(16, 8, grad=True), meta(4, 16, dtype=torch.float32, grad=True)
    y = linear(*inputs[:2], activation="gelu", residual=inputs[2])
    assert y.dtype == torch.float32
    assert described(torch.autograd.grad(y.sum(), inputs)) == described(inputs)


@pytest.mark.parametrize(
    ("window", "sides"), [((2**31 - 1, 2**70), (-1, -1)), (torch.tensor([31, 0]), (31, 0))]
)
def test_a_window_may_be_vast_or_a_tensor(window, sides):
    assert _read_window(window) == sides


def test_a_tangent_is_refused_rather_than_dropped():
    with pytest.raises(NotImplementedError, match="x: forward-mode"):
        torch.func.jvp(lambda x: linear(x, meta(16, 8)), (meta(4, 8),), (meta(4, 8),))


def test_one_compiled_graph_serves_every_token_count():
    from torch._dynamo.testing import CompileCounterWithBackend

    def block(x, w, out):
        hidden = gated_linear(x, *w.repeat(2, 1).chunk(2))
        heads = linear(hidden, w, activation="silu", residual=x).unflatten(-1, (2, 64))
        with torch.no_grad():
            o, lse = attention(heads, heads, heads, "top_left", (16, 0), 0.5, True, out=out)
        return heads, merge_attention(o, lse, o, lse)[0]

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    w = meta(128, 128, grad=True)
    for tokens in (5, 17, 300):
        heads, merged = compiled(meta(3, tokens, 128), w, meta(3, tokens, 2, 64))
        assert merged.shape == (3, tokens, 2, 64)
        assert torch.autograd.grad(heads.sum(), w)[0].shape == w.shape
    assert backend.frame_count == 1


def test_export_records_the_op():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return linear(x, w)

    shapes = ({0: torch.export.Dim("tokens")}, None)
    program = torch.export.export(Layer(), (meta(4, 8), meta(16, 8)), dynamic_shapes=shapes)
    assert torch.ops.kiln.linear.default in [node.target for node in program.graph.nodes]
