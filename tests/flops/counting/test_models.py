"""Each kind of model comes to its closed form, and trains bit for bit as it does without a meter."""

import random

import pytest
import torch

from mfu_meter import Meter
from tests.support import zoo
from tests.support.counting import count, differences, job_or_skip, state_of, step_of


@pytest.mark.parametrize("name", zoo.JOBS)
def test_count_equals_the_closed_form(name, warnings):
    job = job_or_skip(name)
    with Meter(job.model) as meter:
        for _ in range(6):
            with meter.step(job.batch):
                job.train()
    figures = meter.snapshot()
    assert figures.model_flops == pytest.approx(6 * job.flops, rel=job.tolerance, abs=0)
    assert meter._core.details().reading.sums.checkpointed_flops == 6 * job.checkpointed
    assert figures.flops_exact and not figures.uncounted_ops
    assert figures.counted_steps <= 4 or "looped" in name  # whose shapes follow the data
    assert [text for text in warnings() if "peak_flops" not in text] == []


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", zoo.JOBS)
def test_training_is_bit_identical(name, autocast):
    def run(metered):
        job = job_or_skip(name)
        random.seed(0)
        meter = Meter(job.model) if metered else None
        losses = []
        for _ in range(2):
            with step_of(meter, job.batch):
                losses.append(job.train(autocast))
        assert not metered or meter.snapshot().model_flops == pytest.approx(2 * job.flops, rel=2e-4)
        return state_of(job.model, losses)

    try:
        plain = run(metered=False)
    except RuntimeError as error:
        if not autocast:
            raise
        pytest.skip(f"torch cannot run this in bf16 here: {error}")
    assert differences(plain, run(metered=True)) == []


def test_checkpointing_moves_hfu_and_not_mfu(clock):
    def run(name):
        job = zoo.build(name)
        return count(lambda: (job.train(), clock.sleep(1)), job.batch, steps=3, peak_flops=1e7)

    plain, checkpointed = run("gpt"), run("checkpoint_non_reentrant")
    scores = zoo.LAYERS * zoo.ATTENTION / 2  # fused attention's backward computes Q K^T again
    assert plain.mfu == checkpointed.mfu == pytest.approx(zoo.gpt_flops() / 1e7)
    assert plain.hfu == pytest.approx((zoo.gpt_flops() + scores) / 1e7)
    assert checkpointed.hfu == pytest.approx((zoo.gpt_flops() + scores + zoo.LAYERS * zoo.BLOCK) / 1e7)


def test_an_8b_model_is_counted_on_the_meta_device():
    from transformers import LlamaConfig, LlamaForCausalLM, __version__

    if __version__.startswith("5.0."):
        pytest.skip("this release's Llama does not run on the meta device")

    width, hidden, layers, vocab, length = 4096, 14336, 32, 128256, 8192
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model, ids = LlamaForCausalLM(config), torch.zeros(1, length, dtype=torch.long)
    figures = count(lambda: model(input_ids=ids, labels=ids).loss.backward(), ids, model)
    weights = layers * (2 * width * width + 2 * width * width // 4 + 3 * width * hidden) + width * vocab
    assert figures.model_flops == pytest.approx(
        length * (6 * weights + 12 * layers * length * width), rel=1e-6
    )
    assert figures.flops_exact
