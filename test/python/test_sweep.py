"""The sweep's own reference and bounds, on the CPU: plain PyTorch passes them, and small faults do not."""

import narrow
import plain
import pytest
import sweep
import tensors


@pytest.fixture(autouse=True)
def small_and_on_the_cpu(monkeypatch):
    size = sweep.size
    monkeypatch.setattr(sweep, "size", lambda rng, most, *multiples: size(rng, min(most, 300), *multiples))
    monkeypatch.setattr(sweep, "MOST_ROWS", 150)
    for module in (tensors, narrow):
        monkeypatch.setattr(module, "DEVICE", "cpu")


def test_plain_pytorch_passes():
    for layer in range(48):
        sweep.check_layer(plain.Rounded, 0, layer)


@pytest.mark.parametrize("kind", dict.fromkeys(sweep.KINDS))
def test_one_column_of_x_lost_is_caught(kind, monkeypatch):
    def forgetful(op):
        def call(x, *arguments, **keywords):
            x = x.view(tensors.torch.uint8).clone() if x.dtype == narrow.E2M1 else x.clone()
            x[..., -1] = 0
            return op(x, *arguments, **keywords)

        return call

    for name in ("linear", "gated_linear", "scaled_linear", "grouped_linear", "quantize"):
        monkeypatch.setattr(plain.Rounded, name, forgetful(getattr(plain.Rounded, name)))
    for layer in range(sweep.KINDS.index(kind), 32, len(sweep.KINDS)):
        with pytest.raises(AssertionError):
            sweep.check_layer(plain.Rounded, 0, layer)
