"""The ceiling ahead of a run, against arithmetic, published speeds and the live meter."""

import dataclasses
import gc
import json
import pickle
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from mfu_meter import register_op, trace_flops
from mfu_meter.flops.tracing.trace import Trace
from tests.support import full_size, zoo
from tests.support.counting import count, job_or_skip
from tests.support.programs import ROOT
from tests.support.tracing import ONE_PASS, Calling, RawMatmul

GIVEN = {"peak_flops": 1e12, "memory_bandwidth": 1e11}
FREE_MEMORY = {
    "peak_flops": 1e12,
    "memory_bandwidth": 1e30,
}  # the ceiling is then model FLOPs / FLOPs that run


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def linear(rows=8):
    """Forward and the weight's gradient each move an input, a weight and an output."""
    return trace_flops(nn.Linear(1000, 1000, bias=False, device="meta"), meta(rows, 1000))


def test_a_layer_is_bound_by_memory_with_few_rows_and_by_compute_with_many():
    moved = 2 * 4 * (2 * 8 * 1000 + 1000**2)
    flops = 2 * 2 * 8 * 1000**2
    assert linear().ceiling(**GIVEN) == approx(
        (flops / 1e12 / (moved / 1e11), moved / 1e11, moved, 1e12, 1e11)
    )
    assert linear(4096).ceiling(**GIVEN).ceiling_mfu == approx(1)


def test_each_op_is_held_to_its_own_limit():
    model = nn.Sequential(nn.Linear(1000, 1000, bias=False, device="meta"), nn.ReLU())
    matmuls, relu = 2 * 2 * 4096 * 1000**2 / 1e12, (2 + 3) * 4 * 4096 * 1000 / 1e11
    assert trace_flops(model, meta(4096, 1000)).ceiling(**GIVEN).least_seconds == approx(matmuls + relu)


@pytest.mark.parametrize(("optimizer", "passes"), [("sgd", 3), ("momentum", 5), ("AdamW", 7)])
def test_an_update_moves_the_weights_that_train(optimizer, passes):
    model = nn.Sequential(nn.Linear(10, 20).requires_grad_(False), nn.Linear(20, 30))
    trace = trace_flops(model, torch.ones(4, 10, requires_grad=True))
    more = trace.ceiling(**GIVEN, optimizer=optimizer).bytes_moved - trace.ceiling(**GIVEN).bytes_moved
    assert more == passes * 4 * (20 * 30 + 30)


def test_autocast_halves_the_operands_and_adds_its_casts():
    rows, weight = 8 * 1000, 1000**2
    expected = 2 * 2 * (2 * rows + weight) + (4 + 2) * (rows + 2 * weight)
    ceiling = linear().ceiling("h100 sxm", precision=torch.bfloat16)
    assert (ceiling.bytes_moved, ceiling.peak_flops, ceiling.memory_bandwidth) == approx(
        (expected, 989.4e12, 3350e9)
    )
    with torch.autocast("cpu"):
        trace = trace_flops(nn.Linear(1000, 1000, bias=False), torch.ones(8, 1000))
    assert trace.ceiling("H100 SXM") == ceiling


@pytest.mark.parametrize(
    ("layer", "device", "precision", "teraflops"),
    [
        (nn.Conv1d, "A100 SXM4 80GB", None, 156),
        (nn.Conv1d, "A100 SXM4 80GB", "fp32", 156),
        (nn.LSTM, "A100 SXM4 80GB", None, 156),
        (nn.Conv1d, "V100 SXM2", None, 15.7),
        (nn.Conv1d, "MI300X", None, 163.4),
        (nn.Linear, "NVIDIA A100-SXM4-80GB", None, 19.5),
        (nn.Linear, "A100 SXM4 80GB", "tf32", 156),
    ],
)
def test_tf32_is_used_where_torch_would_use_it(layer, device, precision, teraflops):
    trace = trace_flops(layer(4, 4, 1), torch.ones(2, 4, 4))
    assert trace.ceiling(device, precision=precision).peak_flops == approx(teraflops * 1e12)


def attention(kv_heads=8, value_width=64, **options):
    q, k, v = (
        meta(2, heads, 1024, width) for heads, width in ((8, 64), (kv_heads, 64), (kv_heads, value_width))
    )
    model = Calling(
        lambda self, *qkv: F.scaled_dot_product_attention(*qkv, **options, enable_gqa=kv_heads < 8)
    )
    return trace_flops(model, *(each.requires_grad_() for each in (q, k, v)))


@pytest.mark.parametrize(
    ("options", "running_share"),
    [
        ({}, 1),
        ({"is_causal": True}, 0.5),
        ({"dropout_p": 0.1}, 1),
        ({"attn_mask": meta(2, 1, 1024, 1024, dtype=torch.bool)}, 0.5),
        ({"attn_mask": meta(2, 1, 1, 1024, dtype=torch.bool)}, 1),
        ({"is_causal": True, "kv_heads": 2}, 0.5),
    ],
)
def test_attention_is_one_kernel_that_writes_no_scores(options, running_share):
    ceiling = attention(**options).ceiling(**FREE_MEMORY)
    queries, keys = (4 * 2 * heads * 1024 * 64 for heads in (8, options.get("kv_heads", 8)))
    # Forward moves Q, K, V and the output, backward those and their gradients, and both a sum for each query.
    assert ceiling.bytes_moved == 3 * 2 * (queries + keys) + 2 * queries // 64
    assert ceiling.ceiling_mfu == approx(6 / 7 / running_share)  # six matmuls count, and backward repeats one


def test_attention_with_narrower_values():
    ceiling = attention(value_width=32).ceiling(**FREE_MEMORY)
    assert ceiling.ceiling_mfu == approx(3 * 96 / (3 * 96 + 64))


def test_logits_that_come_with_their_loss_start_no_second_backward():
    def forward(self, x, both):
        logits = self.layer(x)
        return (logits.square().mean(), logits)[: 1 + both]

    model = Calling(forward, layer=nn.Linear(10, 10))
    alone, both = (trace_flops(model, torch.ones(4, 10), each).ceiling(**GIVEN) for each in (False, True))
    assert alone == both


def test_an_op_that_needs_values_keeps_its_traced_shape_and_its_gradient():
    model = Calling(lambda self, x: self.layer(x)[x[:, 0] > 0], layer=nn.Linear(100, 100, bias=False))
    x = torch.ones(8, 100)
    x[2:] = -1
    layer, mask, picked, whole = 4 * (2 * 800 + 100**2), 8, 4 * 200, 4 * 800
    forward, backward = layer + (4 * 8 + mask) + (mask + 2 * picked), picked + whole + layer
    assert trace_flops(model, x).ceiling(**GIVEN).bytes_moved == forward + backward


def test_a_gradient_passes_through_an_assignment_by_mask():
    def forward(self, x):
        text = torch.zeros(8, 1000)
        text[torch.arange(8) < 2] = self.layer(x)
        return text

    trace = trace_flops(Calling(forward, layer=nn.Linear(1000, 1000)), torch.ones(2, 1000))
    assert trace.ceiling(**GIVEN).bytes_moved == approx(
        2 * 4 * 1000**2, rel=0.03
    )  # the weight and its gradient


def test_a_kernel_of_the_users_own_takes_the_time_of_its_formula():
    register_op(RawMatmul, lambda args, kwargs, result: 1e9, backward=2)
    model = Calling(lambda self, x: RawMatmul.apply(x, self.weight), weight=nn.Parameter(torch.ones(4, 4)))
    assert trace_flops(model, torch.ones(4, 4)).ceiling(**GIVEN).least_seconds == approx(3e9 / 1e12)


def test_a_sparse_gradient_does_not_fill_the_table():
    model = nn.Sequential(nn.Embedding(100_000, 10, sparse=True), nn.Linear(10, 10))
    assert trace_flops(model, torch.arange(8)).ceiling(**GIVEN, optimizer="sgd").bytes_moved < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ONE_PASS if not name.startswith(("conv1", "conv3"))])
def test_every_model_has_a_ceiling_and_no_random_number_is_drawn(name):
    job = job_or_skip(name)
    trace, rng = trace_flops(job.model, *job.arguments[0], **job.arguments[1]), torch.get_rng_state()
    for precision in (None, "bf16"):
        assert 0 < trace.ceiling("H100 SXM", precision=precision).ceiling_mfu <= 1
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("name", ["cnn", "gpt"])
def test_the_live_meter_agrees(name):
    job = zoo.build(name)
    model = Calling(lambda self, *batch: zoo.mean_square(self.inner(*batch)), inner=job.model)
    ceiling = trace_flops(model, *job.batch).ceiling(**GIVEN)
    live = count(
        lambda: (model.zero_grad(), model(*job.batch).backward()), job.batch, model, steps=3, **GIVEN
    )
    # Kernels differ in the layout of their results, which costs a copy here and there.
    assert (ceiling.bytes_moved, ceiling.ceiling_mfu) == approx(
        (live.bytes_moved / 3, live.ceiling_mfu), rel=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "precision", "images_per_second"),
    [("A100 SXM4 80GB", "fp16", 2470), ("V100 SXM2", "fp32", 367)],
)
def test_resnet_50_as_nvidia_published_it(device, precision, images_per_second):
    with torch.device("meta"):
        trace = trace_flops(full_size.ResNet50(), meta(256, 3, 224, 224), meta(256, dtype=torch.long))
    most = 256 / trace.ceiling(device, precision=precision, optimizer="momentum").least_seconds
    assert most / 3 < images_per_second < most


@pytest.mark.slow
@pytest.mark.parametrize("build", [full_size.Llama, full_size.huggingface_llama])
def test_llama_3_8b_as_torchtitan_published_it(build):
    with torch.device("meta"):
        model, ids = build(8192).bfloat16(), meta(2, 8192, dtype=torch.long)
    trace = trace_flops(model, input_ids=ids, labels=ids)
    most = 2 * 8192 / trace.ceiling("H100 SXM", memory_bandwidth="2.4 TB/s").least_seconds
    assert most / 3 < 5762 < most


def test_a_trace_is_plain_data():
    model, x = zoo.GPT(), zoo.ids()
    trace = trace_flops(model, x)
    alive = [weakref.ref(each) for each in (model, x, *model.parameters())]
    del model, x
    gc.collect()
    assert not any(each() is not None for each in alive)
    with torch.inference_mode():
        assert pickle.loads(pickle.dumps(trace)).ceiling("L4") == trace.ceiling("L4")
    by_hand = Trace(*json.loads(json.dumps(dataclasses.asdict(trace))).values())
    with pytest.raises(RuntimeError, match=r"mfu_meter\.Meter"):
        by_hand.ceiling("L4")


@pytest.mark.parametrize(
    ("device", "options", "fix"),
    [
        ("H100", {}, "could be any of: H100 SXM"),
        ("H10 SXM", {}, "did you mean H100 SXM"),
        (None, {"peak_flops": 1e12}, "memory_bandwidth='3.35 TB/s'"),
        (None, {"memory_bandwidth": 1e12}, "name a card"),
        ("RTX 3060", {}, "no bandwidth for GeForce RTX 3060"),
        ("T4", {"precision": "bf16"}, "T4 has no bf16 peak; use precision='fp16'"),
        ("L4", {"precision": "fp8"}, "convert the model"),
        ("L4", {"memory_bandwidth": 300}, "write '300 GB/s'"),
        ("L4", {"optimizer": "lion"}, "'adamw'"),
    ],
)
def test_a_wrong_argument_gets_its_fix(device, options, fix):
    with pytest.raises(ValueError, match=re.escape(fix)):
        linear().ceiling(device, **options)


def test_a_model_without_flops_has_no_ceiling():
    with pytest.raises(ValueError, match="no FLOPs"):
        trace_flops(nn.ReLU(), torch.ones(4)).ceiling("L4")


def test_the_pages_example_prints_what_the_page_says(capsys):
    page = (ROOT / "docs/internals/ceiling.md").read_text()
    script, printed = re.search(
        r"## Ahead of a run.*?```python\n(.*?)```\n\n```text\n(.*?)```", page, re.S
    ).groups()
    exec(script, {})
    assert capsys.readouterr().out == printed
