"""Random calls of the GEMM ops and of quantize, checked in float64 to the bounds of docs/accuracy.md.

A layer is drawn once and called with several row counts, since compiling its kernels takes most of the time.
"""

import math
import random
from typing import NamedTuple

import narrow
import plain
import tensors
from narrow import E2M1, E4M3, E5M2, E8M0
from tensors import indices, randn, torch

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
U = 2.0**-24
CALLS_PER_LAYER, MOST_ROWS = 5, 3000
ACTIVATIONS = [None, None, None, "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
ALIGNED_VIEWS = ["dense", "dense", "padded", "transposed"]
VIEWS = [*ALIGNED_VIEWS, "dense", "shifted", "stepped"]


def size(rng, most, multiples=(1,)):
    multiple = rng.choice(multiples)
    return multiple * int((most // multiple + 1) ** rng.random())


def view(tensor, kind):
    """The same values in another layout, with NaN in the gaps."""
    if kind == "dense" or tensor.dim() == 0 or (kind == "transposed" and tensor.dim() == 1):
        return tensor
    if kind == "transposed":
        return view(tensor.mT, "padded").mT
    if tensor.dtype == E2M1:
        return view(tensor.view(torch.uint8), kind).view(E2M1)
    *lead, columns = tensor.shape
    pitch = (columns // 8 + 2) * 16
    poison = torch.full((*lead, pitch * tensor.itemsize), 255, dtype=torch.uint8, device=tensor.device)
    start, step = {"padded": (0, 1), "shifted": (1, 1), "stepped": (0, 2)}[kind]
    return poison.view(tensor.dtype)[..., start::step][..., :columns].copy_(tensor)


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor

    def plus(self, term):
        value = self.value + term.double()
        return Bounded(value, self.error + 2 * U * (value.abs() + term.double().abs()))

    def times(self, other):
        value = self.value * other.value
        error = self.error * (other.value.abs() + other.error) + other.error * self.value.abs()
        return Bounded(value, error + 2 * U * value.abs())

    def activated(self, name):
        if name is None:
            return self
        own = 1.25 * 2**-11 if "tanh" in name else 4e-6
        steepest = 1.13  # of any of them: GELU's
        return Bounded(
            plain.activate(name, self.value), steepest * self.error + own * self.value.abs() + 4e-6
        )

    def check(self, got, dtype):
        assert (got.dtype, got.shape) == (dtype, self.value.shape)
        info = torch.finfo(dtype)
        allowed = self.error + info.eps / 2 * (self.value.abs() + self.error).clamp(min=info.tiny)
        wrong = ~((got.double() - self.value).abs() <= allowed)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {list(got.shape)} are wrong; at {at}, {float(got[at])} is not "
                f"{float(self.value[at])} ± {float(allowed[at]):.2g}"
            )


def gemm(multiply, a, b, k, fp8=False, roundings=0):
    """`multiply` is bilinear, and `roundings` of its operands are first rounded to 16 bits."""
    value, magnitude = multiply(a, b), multiply(a.abs(), b.abs())
    error = (4 * math.sqrt(k) + 6) * U * magnitude + k * U * value.abs()
    if fp8:
        error += 2**-10 * magnitude + 2**-13 * min(k, 128) * value.abs()
    if roundings:
        error += roundings * 2**-8 * torch.minimum(magnitude * 1.01, 4 * multiply(a * a, b * b).sqrt())
        error += 2**-24 * multiply(a.abs(), torch.ones_like(b))  # f16 underflows
    return Bounded(value, error)


def by_transposed(a, b):
    return a @ b.mT


def check_gradients(y, x, w, multiply):
    dy = randn(*y.shape, dtype=y.dtype)
    dx, dw = torch.autograd.grad(y, (x, w), dy)
    x, w, dy = x.detach().double().nan_to_num(), w.detach().double(), dy.double()

    def gradient(of, at):
        return lambda other, dy: torch.func.vjp(lambda each: of(each, other), at)[1](dy)[0]

    gemm(gradient(multiply, x), w, dy, w.shape[-2]).check(dx, y.dtype)
    gemm(gradient(lambda w, x: multiply(x, w), w), x, dy, x.shape[-2]).check(dw, y.dtype)


class Layer:
    """What picks a call's kernels, but for its rows."""

    def __init__(self, rng):
        # Most layers suit the tensor cores' kernels, which one odd size or view would rule out.
        is_aligned = rng.random() < 0.65
        self.n = size(rng, 1100, (1, 8, 8, 64) if is_aligned else (1, 8))
        self.k = size(rng, 2200, (16, 32, 128) if is_aligned else (1, 1, 8))
        self.dtype = rng.choice([BF16, BF16, F16] if is_aligned else [BF16, F16, F32])
        self.activation, self.has_bias = rng.choice(ACTIVATIONS), rng.random() < 0.4
        self.views = {
            name: rng.choice(VIEWS) for name in ("x", "w", "up", "bias", "residual", "out", "scale")
        }
        if is_aligned:
            self.views |= {name: rng.choice(ALIGNED_VIEWS) for name in ("x", "w", "up")}

    def __repr__(self):
        return f"{type(self).__name__}({vars(self)})"

    def wide(self, name, *shape, dtype=None, factor=1):
        return view((randn(*shape, dtype=F32) * factor).to(dtype or self.dtype), self.views[name])

    def rows(self, *lead):
        return self.wide("x", *lead, self.k, factor=self.k**-0.5)


class Linear(Layer):
    def __init__(self, rng):
        super().__init__(rng)
        self.residual = rng.choice([None, None, self.dtype, F32])
        self.out = rng.choice([None, None, "own", "residual"])
        self.needs_grad = rng.random() < 0.12
        if self.needs_grad:
            self.activation = self.residual = self.out = None

    def check(self, ops, rng, m):
        lead = rng.choice([(m,), (m,), (2, (m + 1) // 2)])
        x, w = self.rows(*lead), self.wide("w", self.n, self.k)
        bias = self.wide("bias", self.n) if self.has_bias else None
        residual = self.residual and self.wide("residual", *lead, self.n, dtype=self.residual)
        dtype = self.residual or self.dtype
        out = {"own": self.wide("out", *lead, self.n, dtype=dtype), "residual": residual}.get(self.out)

        expected = gemm(by_transposed, x.double(), w.double(), self.k)
        expected = (expected if bias is None else expected.plus(bias)).activated(self.activation)
        expected = expected if residual is None else expected.plus(residual)
        x, w = (each.detach().requires_grad_(self.needs_grad) for each in (x, w))
        y = ops.linear(x, w, bias, self.activation, residual, out)
        expected.check(y.detach() if out is None else out, dtype)
        if self.needs_grad:
            check_gradients(y, x, w, by_transposed)


class GatedLinear(Layer):
    def __init__(self, rng):
        super().__init__(rng)
        self.weights = rng.choice(["apart", "stacked", "interleaved"])
        self.needs_grad = rng.random() < 0.25  # the kernel then stores both GEMMs' results too

    def check(self, ops, rng, m):
        x, w = self.rows(m), self.wide("w", 2 * self.n, self.k)
        pair = {
            "apart": (w[: self.n], self.wide("up", self.n, self.k)),
            "stacked": w.chunk(2),
            "interleaved": (w[0::2], w[1::2]),
        }[self.weights]
        gate, up = (gemm(by_transposed, x.double(), each.double(), self.k) for each in pair)
        y = ops.gated_linear(x.detach().requires_grad_(self.needs_grad), *pair, self.activation)
        gate.activated(self.activation).times(up).check(y.detach(), self.dtype)


class Format(NamedTuple):
    dtype: torch.dtype
    recipe: str
    scale_dtype: torch.dtype


def draw_formats(rng):
    """Those of x and w. An x of None is 16 or 32 bits wide."""

    def fp8(recipe):
        return Format(rng.choice([E4M3, E4M3, E5M2]), recipe, rng.choice([F32, F32, F32, BF16, E8M0]))

    layout = rng.choice(["", "_swizzled"])
    mxfp8, mxfp4 = (Format(dtype, f"1x32{layout}", E8M0) for dtype in (E4M3, E2M1))
    nvfp4 = Format(E2M1, f"1x16{layout}", E4M3)
    any_fp8 = [fp8(rng.choice(["tensor", "row", "1x128", "128x128"])) for _ in range(2)]
    return rng.choice(
        [(fp8("tensor"), fp8("tensor")), (fp8("row"), fp8("row")), (fp8("1x128"), fp8("128x128"))] * 2
        + [any_fp8, any_fp8, (None, any_fp8[0]), (None, fp8("128x128")), (None, mxfp4), (None, nvfp4)]
        + [(mxfp8, mxfp8), (mxfp4, mxfp4), (nvfp4, nvfp4), (mxfp8, mxfp4)]
    )


class ScaledLinear(Layer):
    def __init__(self, rng):
        super().__init__(rng)
        self.formats = draw_formats(rng)
        self.gated, self.names_recipes = rng.random() < 0.3, rng.random() < 0.5
        self.k += self.k % 2 * any(each and each.dtype == E2M1 for each in self.formats)
        # Narrow operands give results whose product f16 cannot hold.
        self.out_dtype = rng.choice([BF16, BF16, F32, BF16 if self.gated else F16])
        self.groups = ()

    def operand(self, name, form, *lead):
        """The tensor, its real values, and the keywords that go with it."""
        if form is None:
            data = self.rows(*lead) if name == "x" else self.wide(name, *lead, self.k)
            return data, data.double(), {}
        block = narrow.BLOCKS[form.recipe.removesuffix("_swizzled")]
        data, scale, real = narrow.operand((*lead, self.k), block, form.dtype, form.scale_dtype)
        is_swizzled = form.recipe.endswith("swizzled")
        scale = narrow.swizzled(scale) if is_swizzled else view(scale, self.views["scale"])
        looks_by_row = scale.shape[-2:] == (1, lead[-1])
        recipe = form.recipe if self.names_recipes or looks_by_row else None
        kind = self.views[name]
        kind = "padded" if form.dtype == E2M1 and kind in ("transposed", "stepped") else kind
        return view(data, kind), real.double(), {f"{name}_scale": scale, f"{name}_recipe": recipe}

    def arguments(self, *lead):
        """Also returns the real values of x and w."""
        n = self.n * (2 if self.gated else 1)
        x, real_x, x_keywords = self.operand("x", self.formats[0], *lead)
        w, real_w, w_keywords = self.operand("w", self.formats[1], *self.groups, n)
        bias = self.wide("bias", *self.groups, n) if self.has_bias else None
        arguments = {"x": x, "w": w, "bias": bias, "x_scale": None, **x_keywords, **w_keywords}
        arguments |= {"activation": self.activation, "gated": self.gated, "out_dtype": self.out_dtype}
        return arguments, real_x, real_w

    def expected(self, multiply, x, w, bias):
        formats = [each for each in self.formats if each]
        fp8 = [each.dtype != E2M1 for each in formats] == [True, True]
        by_128 = all(each.recipe in ("tensor", "row", "1x128", "128x128") for each in formats)
        roundings = 0 if fp8 and by_128 else sum(each.scale_dtype != E8M0 for each in formats)
        z = gemm(multiply, x, w, self.k, fp8, roundings)
        z = z if bias is None else z.plus(bias)
        if not self.gated:
            return z.activated(self.activation)
        gate, up = map(Bounded, z.value.chunk(2, -1), z.error.chunk(2, -1))
        return gate.activated(self.activation).times(up)

    def check(self, ops, rng, m):
        arguments, x, w = self.arguments(m)
        self.expected(by_transposed, x, w, arguments["bias"]).check(
            ops.scaled_linear(**arguments), self.out_dtype
        )


class GroupedLinear(ScaledLinear):
    def __init__(self, rng):
        super().__init__(rng)
        self.groups, self.masked, self.needs_grad = (size(rng, 9),), rng.random() < 0.3, rng.random() < 0.12
        if self.needs_grad or rng.random() < 0.5:
            self.formats = (None, None)
        if self.needs_grad:
            self.activation, self.gated, self.out_dtype = None, False, self.dtype

    def check(self, ops, rng, m):
        (groups,) = self.groups
        numbers = torch.arange(groups, device=tensors.DEVICE)[:, None]
        if self.masked:
            m = math.ceil(m / groups)
            offsets = indices([rng.choice([0, m, *[rng.randint(0, m)] * 3]) for _ in range(groups)])
            member = torch.arange(m, device=tensors.DEVICE) < offsets[:, None]
        else:
            ends = [rng.randint(0, m) for _ in range(groups - 1)] + [rng.choice([m, rng.randint(0, m)])]
            offsets = indices([0, *sorted(ends)])
            member = (
                torch.bucketize(torch.arange(m, device=tensors.DEVICE), offsets[1:], right=True) == numbers
            )

        def own_rows(by_group):
            kept = by_group * member[..., None]
            return kept if self.masked else kept.sum(0)

        def multiply(a, b):
            return own_rows(a @ b.mT)

        arguments, x, w = self.arguments(*((groups, m) if self.masked else (m,)))
        if self.formats[0] is None:
            arguments["x"].masked_fill_(~(member if self.masked else member.any(0))[..., None], torch.nan)
        bias = own_rows(arguments["bias"][:, None].double()) if self.has_bias else None
        arguments |= {name: arguments[name].detach().requires_grad_() for name in "xw" if self.needs_grad}
        y = ops.grouped_linear(offsets=offsets, **arguments)
        self.expected(multiply, x, w, bias).check(y.detach(), self.out_dtype)
        if self.needs_grad:
            check_gradients(y, arguments["x"], arguments["w"], multiply)


class Quantize(Layer):
    def __init__(self, rng):
        super().__init__(rng)
        blocks = [
            *narrow.BLOCKS.values(),
            (1, 128),
            (128, 1),
            (32, 1),
            (0, 1),
            (size(rng, 200), size(rng, 200)),
        ]
        self.block, self.batch = rng.choice(blocks), rng.choice([(), (), (3,)])
        self.data_dtype, self.scale_dtype = rng.choice([E4M3, E4M3, E5M2]), rng.choice([F32, E8M0])

    def check(self, ops, rng, m):
        x = self.rows(*self.batch, m)
        x[..., : rng.choice([0, 0, m // 2]), :] = 0
        data, scale = ops.quantize(x, self.block, self.data_dtype, self.scale_dtype)
        assert (data.dtype, scale.dtype) == (self.data_dtype, self.scale_dtype)
        largest = torch.finfo(self.data_dtype).max
        least = narrow.block_maxima(x.double(), self.block) / largest
        if self.scale_dtype == F32:
            Bounded(least.clamp(min=2.0**-126), 4 * U * least).check(scale, F32)
        else:
            powers = scale.view(torch.uint8).double() - 127
            low, high = ((least * (1 + side * U)).log2().ceil().clamp(min=-127) for side in (-4, 4))
            assert powers.shape == least.shape and ((low <= powers) & (powers <= high)).all()
        exact = (x.double() / narrow.spread(scale, self.block, x.shape).double()).nan_to_num()
        nearest = exact.clamp(-largest, largest).to(self.data_dtype).double()
        Bounded(exact, (nearest - exact).abs() + 32 * U * exact.abs()).check(data.float(), F32)


KINDS = [Linear, GatedLinear, ScaledLinear, GroupedLinear, Quantize, ScaledLinear, GroupedLinear, Linear]


def check_layer(ops, seed, number):
    """`ops` is kiln.torch, or a stand-in."""
    rng = random.Random(f"{seed} {number}")
    torch.manual_seed(rng.getrandbits(63))
    layer = KINDS[number % len(KINDS)](rng)
    # Two ranges of rows, so that the calls share their plans.
    most = [size(rng, MOST_ROWS), rng.randint(1, MOST_ROWS)]
    for call in range(CALLS_PER_LAYER):
        m = rng.randint(math.ceil(most[call % 2] * 0.8), most[call % 2])
        print(f"seed {seed}, m={m}: {layer}")  # shown if it fails
        layer.check(ops, rng, m)
