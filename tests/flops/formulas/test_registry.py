"""Walks all the ops that torch has, so that a matmul which a new release adds cannot count as 0 in silence."""

import re

import pytest
import torch
from torch.utils.flop_counter import flop_registry

from mfu_meter.flops.counting.op_counter import COMPOSITES
from mfu_meter.flops.formulas.blind_spots import is_suspect
from mfu_meter.flops.formulas.registry import FORMULAS, known_as

# On purpose far wider than the meter's own pattern.
SOUNDS_LIKE_A_MATMUL = re.compile(
    r"mm|mv|matmul|linear|conv|att(entio)?n|gem[mv]|dot|rnn|lstm|gru|einsum|transformer"
)
NO_MATMULS = {
    "only sound so": r".*(gamma|hamming|cumm(ax|in)|dummy|convert|upsample|symm|comm|immediate|summary).*",
    "rearrange a weight": r".*(reorder|flatten_weight|quantize_weight|_prepack|fbgemm_pack).*|_cslt_sparse_mm_search",
    "are a cell's gates, after its matmuls": r"_thnn_(fused|differentiable)_(lstm|gru)_cell.*",
    "multiply element by element, and sum": r"linalg_vecdot",
}


def all_ops():
    """Less those of bitsandbytes, which other tests may have imported, and whose ops test_libraries.py goes through."""
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    return sorted(name for name in names if not name.startswith("bitsandbytes::"))


def is_accounted_for(name):
    """Priced by a formula or by the ops inside it, or else named as uncounted."""
    return (
        known_as(name) in FORMULAS or name in COMPOSITES or name.startswith("torch_nn::") or is_suspect(name)
    )


def overlooked(names):
    harmless = re.compile("|".join(NO_MATMULS.values()))
    ops = {name: name.partition("::")[2] for name in names if not is_accounted_for(name)}
    return [
        name for name, op in ops.items() if SOUNDS_LIKE_A_MATMUL.search(op) and not harmless.fullmatch(op)
    ]


def test_each_op_that_sounds_like_a_matmul_is_priced_or_named():
    assert {"aten::mm", "aten::linear_backward", "aten::_sparse_semi_structured_linear"} <= set(all_ops())
    assert overlooked(all_ops()) == []


def test_so_is_each_that_torchs_own_counter_prices():
    names = [str(op).replace(".", "::") for op in flop_registry if str(op).startswith("aten.")]
    assert len(names) > 10 and [name for name in names if not is_accounted_for(name)] == []


def test_an_op_that_is_neither_is_noticed():
    assert overlooked(["aten::fused_gemm_gelu", "aten::relu"]) == ["aten::fused_gemm_gelu"]


@pytest.mark.parametrize("name", sorted(COMPOSITES - FORMULAS.keys()))
def test_a_composite_that_has_a_kernel_of_its_own_is_named(name):
    """The counter cannot look inside such a kernel."""
    overloads = [each for each in torch._C._dispatch_get_all_op_names() if each.partition(".")[0] == name]
    keys = ("CPU", "CUDA", "MPS", "XPU", "NestedTensorCPU", "NestedTensorCUDA", "MkldnnCPU")
    has_own = any(torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for op in overloads for key in keys)
    assert is_suspect(name) or not has_own
