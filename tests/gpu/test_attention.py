"""Each attention kernel: forward is twice Q K^T, a step six times, and a fused backward recomputes it once."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from tests.gpu.comparison import REORDERED_SUMS, Comparison, assert_counted, compiled
from tests.gpu.models import Functional

ROWS, HEADS, LENGTH, WIDTH = 2, 2, 128, 64
SCORES = 2 * ROWS * HEADS * LENGTH * LENGTH * WIDTH  # Q K^T

pytestmark = pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])


def train(compare, attend, mode, shape=(ROWS, HEADS, LENGTH, WIDTH), **options):
    query, key, value = (torch.randn(shape, requires_grad=True) for _ in range(3))
    prepare = partial(compiled, device=compare.device) if mode == "compiled" else None
    return compare.loop(
        Functional(attend, key, value), query, prepare=prepare, tolerance=REORDERED_SUMS, **options
    )


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_backend(device, compare, backend, mode):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    probe = torch.ones(ROWS, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        try:
            attend(probe, probe, probe)
        except RuntimeError as error:
            if not re.search("No available kernel|No viable backend", str(error)):
                raise
            pytest.skip("this device has no such kernel")
        snapshot = train(compare, attend, mode)
    assert_counted(snapshot, 6 * SCORES, recomputed=0 if backend == "MATH" else SCORES)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(device, compare, mode, monkeypatch):
    if device == "cpu":  # torch refuses a backward here, though its reference kernel has one
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    mask = flex_attention.create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, device)

    def attend(query, key, value):
        return flex_attention.flex_attention(query, key, value, block_mask=mask)

    assert_counted(train(compare, attend, mode), 6 * SCORES, recomputed=SCORES)  # a mask counts in full


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["sdpa", "flex"])
@pytest.mark.real_card("the mask's values")
def test_masked_attention_over_packed_documents(device, compare, mode, kernel, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    documents, positions = (
        (torch.arange(LENGTH, device=device) >= 48).long(),
        torch.arange(LENGTH, device=device),
    )

    def lets_through(b, h, i, j):
        return (i >= j) & (documents[i] == documents[j])

    if kernel == "flex":
        blocks = flex_attention.create_block_mask(lets_through, None, None, LENGTH, LENGTH, device)
        attend = partial(flex_attention.flex_attention, block_mask=blocks)
    else:
        attend = partial(
            F.scaled_dot_product_attention, attn_mask=lets_through(0, 0, positions[:, None], positions)
        )
    scores = SCORES * (48 * 49 + 80 * 81) // 2 // LENGTH**2
    assert_counted(train(compare, attend, mode, attention="masked"), 6 * scores, recomputed=scores)


@pytest.mark.gpu
def test_variable_length_attention(mode, record_property):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    documents = (100, 28, 128)
    offsets = torch.tensor([0, 100, 128, 256], dtype=torch.int32, device="cuda")

    def attend(query, key, value):
        return varlen.varlen_attn(query, key, value, offsets, offsets, max(documents), max(documents))

    snapshot = train(Comparison("cuda", record_property), attend, mode, (sum(documents), HEADS, WIDTH))
    scores = 2 * HEADS * sum(length**2 for length in documents) * WIDTH
    assert_counted(snapshot, 6 * scores, recomputed=scores)
