"""The advice's wording: the exact setting, the right name, and no claim that the report's figures deny."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from pytest import approx
from torch import nn

from mfu_meter import Meter, attach
from mfu_meter.hardware.telemetry import Telemetry
from mfu_meter.report.job import Job
from mfu_meter.report.text import job_text
from mfu_meter.report.verdict import verdict
from tests.report import test_findings
from tests.report.test_large_losses import found, run
from tests.support.device import pretend_card
from tests.support.lin import LIN, layer, rows
from tests.support.towers import Delay, Linear, Norm
from tests.support.watched import Watched

pytestmark = pytest.mark.usefixtures("toy_device")


@pytest.mark.parametrize(
    ("framework", "settings"),
    [
        (None, ('torch.autocast("cuda", torch.bfloat16)', "num_workers=3", "collate_fn")),
        ("lightning", ('precision="bf16-mixed"', "num_workers=3", "collate_fn")),
        ("huggingface", ("bf16=True", "dataloader_num_workers=3", "group_by_length")),
    ],
)
def test_each_framework_gets_its_own_setting(clock, monkeypatch, framework, settings):
    pretend_card(monkeypatch, "NVIDIA A100-SXM4-80GB")
    findings = found(
        replace(test_findings.run(clock, wait=1.5, padded=5, peak_flops=None), framework=framework)
    )
    for kind, setting in zip(("precision", "data_wait", "padding"), settings, strict=True):
        assert setting in findings[kind].action


@pytest.mark.parametrize(
    ("framework", "setting"), [("lightning", "AsyncCheckpointIO()"), ("huggingface", "save_steps")]
)
def test_a_trainer_is_told_its_own_way_to_save_for_less(clock, framework, setting):
    findings = found(replace(test_findings.run(clock, save=6.25), framework=framework))
    assert setting in findings["checkpoints"].action


def test_a_card_without_bf16_is_told_of_fp16_and_its_scaler(clock, monkeypatch):
    pretend_card(monkeypatch, "Tesla V100-SXM2-16GB")
    assert (
        "torch.float16), with a GradScaler"
        in found(test_findings.run(clock, peak_flops=None))["precision"].action
    )


def test_a_cpu_is_told_of_bf16_only_if_that_is_faster_there(clock, monkeypatch):
    for times, kinds in ((4, ["precision"]), (1.2, [])):
        peaks = {"fp32": 2 * LIN, "bf16": times * 2 * LIN}
        monkeypatch.setattr("mfu_meter.hardware.peak.measured_peak", lambda _, name, peaks=peaks: peaks[name])
        findings = found(test_findings.run(clock, peak_flops=None))
        assert {kind: each.gain for kind, each in findings.items()} == approx(
            dict.fromkeys(kinds, 1 - 1.5 / 4), abs=0.01
        )


@pytest.mark.parametrize(("floor", "gain"), [(0.06, 0.4 / 2 * 20 / 21), (0.004, None)])
def test_compiling_halves_the_measured_time_of_a_module_that_moves_memory(clock, floor, gain):
    """Far above its floor, something else holds the module up."""
    model = nn.Sequential(Linear(16, 4096, clock.sleep, (0.3, 0.3)), Norm(clock.sleep, (0.2, 0.2)))
    flops, moved = 2 * 2 * 8 * 16 * 4096, 9 * 8 * 4096 * 4  # the norm reads or writes nine tensors
    finding = found(run(clock, model, peak_flops=flops / 0.6, memory_bandwidth=moved / floor)).get("eager")
    assert finding.gain == approx(gain, abs=0.005) if gain else finding is None


def small_batches(clock, monkeypatch, every):
    """On a GPU, 600 ops that take 12 ms, of which the device needs next to none."""
    pretend_card(monkeypatch, "Tesla P100-PCIE-16GB")
    model = nn.Sequential(*(layer() for _ in range(200)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Meter(model) as meter:
        for step in range(1, 25):
            with meter.step(batch := rows()):
                clock.sleep(0.012)
                model(batch).sum().backward()
                if step % every == 0:
                    optimizer.step()
    return replace(meter._core.details(), framework="huggingface")


@pytest.mark.parametrize(
    ("every", "factor", "advice"),
    [(1, 8, "retune the learning rate"), (4, 4, "gradient_accumulation_steps=1")],
)
def test_a_larger_batch_shares_the_launches(clock, monkeypatch, every, factor, advice):
    findings = found(small_batches(clock, monkeypatch, every))
    assert findings["batch_size"].gain == approx((1 - 1 / factor) * 23 / 24, abs=0.01)
    assert f"per_device_train_batch_size={8 * factor}" in findings["batch_size"].action
    assert advice in findings["batch_size"].action and "reduce-overhead" in findings["launch_bound"].action


@pytest.mark.parametrize(("every", "advice"), [(4, "after every batch,"), (6, "after every 3 batches,")])
def test_a_plain_loop_is_told_when_to_update(clock, monkeypatch, every, advice):
    details = replace(small_batches(clock, monkeypatch, every), framework=None)
    assert advice in found(details)["batch_size"].action


@pytest.mark.parametrize(("used", "size"), [(3, 32), (7, 16), (9, None)])
def test_a_larger_batch_must_fit_the_card(clock, monkeypatch, used, size):
    card = Telemetry(peak_memory_bytes=used * 2**30, total_memory_bytes=16 * 2**30)
    finding = found(replace(small_batches(clock, monkeypatch, 1), telemetry=card)).get("batch_size")
    assert f"batch_size={size} " in finding.action if size else finding is None


@pytest.mark.parametrize("denial", [{"replays_graphs": True}, {"telemetry": Telemetry(utilization=1)}])
def test_a_replayed_graph_or_a_busy_card_is_not_bound_by_launches(clock, monkeypatch, denial):
    assert "launch_bound" not in found(replace(small_batches(clock, monkeypatch, 1), **denial))


@pytest.mark.parametrize("fault", [{"wait": 1}, {"idle": 1}])
def test_a_card_that_says_it_is_busy_is_not_called_idle(clock, fault):
    details = replace(test_findings.run(clock, **fault), telemetry=Telemetry(utilization=1))
    text = job_text(Job([details]))
    assert "GPU utilisation 100%" in text and "50.0% of train time" in " ".join(text.split())
    assert not any(word in text for word in ("idle", "starves", "device waits"))


def test_a_small_gain_is_advised_and_is_not_the_verdict(clock):
    details = run(clock, update=0.07, optimizer=torch.optim.AdamW)
    assert list(found(details)) == ["optimizer"] and "optimizer" not in verdict(Job([details]))


def test_a_hang_between_steps_is_no_loss_of_each_step(clock):
    watched = Watched(clock)
    watched.wait(100)
    watched.step(), watched.step()
    assert list(found(watched.meter._core.details())) == ["hang"]


def test_an_update_by_hand_is_named(clock):
    with attach(model := layer(), peak_flops=10 * LIN) as meter:
        for _ in range(10):
            Delay.apply(model(rows()), clock.sleep, (0, 1)).sum().backward()
            clock.sleep(3)
    details = meter._core.details()
    assert "No torch optimizer" in found(details)["between_steps"].action and "idle" not in verdict(
        Job([details])
    )


class LanguageModel(nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.head, self.clock = Linear(16, 4096, clock.sleep, (0.1, 0.2)), clock

    def forward(self, x):
        logits = Delay.apply(self.head(x), self.clock.sleep, (0.3, 0.4))
        return nn.functional.cross_entropy(logits.double(), torch.zeros(len(x), dtype=torch.long))


@pytest.mark.parametrize(
    ("wrapper", "name"), [(lambda model: model, "(loss)"), (nn.Sequential, "(loss, in *)")]
)
def test_a_language_models_loss_is_named(clock, wrapper, name):
    job = Job([run(clock, wrapper(LanguageModel(clock)), peak_flops=1e8)])
    assert (job.module_lines[0].label, job.module_lines[0].time_share) == (name, approx(0.7))
    assert f"`{name}` takes 70% of the step" in verdict(job)


def test_looped_experts_are_credited_with_the_modules_that_they_call(clock):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.each = nn.ModuleList(Linear(16, 16, clock.sleep, (0.04, 0.04)) for _ in range(4))

        def forward(self, x):
            return Delay.apply(sum(expert(x) for expert in self.each), clock.sleep, (0.2, 0.2))

    model = nn.Sequential(OrderedDict(experts=Experts(), head=Linear(16, 64, clock.sleep, (0.14, 0.14))))
    finding = found(run(clock, model, peak_flops=1e9))["slow_module"]
    assert finding.gain == approx(0.72 * 20 / 21, abs=0.001) and "grouped_mm" in finding.action


def test_long_names_that_end_alike_are_told_apart(clock):
    def nested():
        module = Linear(16, 16, clock.sleep, (0.1, 0.1))
        for name in ("self_attention", "transformer_blocks", "attentions", "a_long_name"):
            module = nn.Sequential(OrderedDict({name: module}))
        return module

    model = nn.Sequential(
        OrderedDict(unet=nn.Sequential(OrderedDict(down_blocks=nested(), up_blocks=nested())))
    )
    names = [
        line.split()[0]
        for line in job_text(Job([run(clock, model)])).splitlines()
        if " 50.0% " in line and "attention" in line
    ]
    assert [name.split("...")[0] for name in names] == ["down_blocks", "up_blocks"]
