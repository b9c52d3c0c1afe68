"""torchao's fp8 training. Each layer is one `autograd.Function`, with a product in forward and two in backward."""

from functools import partial

import pytest
import torch

from tests.gpu.comparison import REORDERED_SUMS, STEPS, assert_counted, assert_cublas_agrees, compiled
from tests.gpu.models import LINEAR, linear, rows
from tests.gpu.test_precision import require_capability

pytestmark = pytest.mark.filterwarnings("ignore")

# How many of a layer's three products are in fp8.
RECIPES = {"tensorwise": 3, "rowwise": 3, "rowwise_with_gw_hp": 2}


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe(device, compare, recipe, mode):
    float8 = pytest.importorskip("torchao.float8")
    require_capability(device, (8, 9))
    if device == "cpu" and recipe != "tensorwise" and torch.__version__ < (2, 13):
        pytest.skip("on a CPU, this torch has no rowwise scales")
    model = torch.nn.Sequential(linear(), torch.nn.Tanh(), linear()).bfloat16()
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    prepare = partial(compiled, device=device) if mode == "compiled" else None
    options = {"peak_flops": 1e12} if device == "cpu" else {}  # measuring a CPU's emulated fp8 is slow
    batch = rows().bfloat16().requires_grad_()
    snapshot = compare.loop(model, batch, prepare=prepare, tolerance=REORDERED_SUMS, **options)
    assert_counted(snapshot, 2 * 3 * LINEAR)
    assert snapshot.flops_by_precision["fp8"] == STEPS * 2 * RECIPES[recipe] * LINEAR
    if (device, recipe) == ("cuda", "tensorwise"):  # torch has kernels of its own for rowwise scales
        assert_cublas_agrees(2 * snapshot.model_flops)  # the unmetered run's too
