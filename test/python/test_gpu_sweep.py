"""The seeded sweep over the GEMM ops and quantize. KILN_SWEEP_DRAWS and KILN_SWEEP_SEED widen and vary it."""

import math
import os

import pytest
import sweep

import kiln.torch

pytestmark = pytest.mark.gpu

DRAWS = int(os.environ.get("KILN_SWEEP_DRAWS", "100"))
SEED = int(os.environ.get("KILN_SWEEP_SEED", "0"))


@pytest.mark.parametrize("layer", range(math.ceil(DRAWS / sweep.CALLS_PER_LAYER)))
def test_random_calls_match_float64(layer):
    sweep.check_layer(kiln.torch, SEED, layer)
