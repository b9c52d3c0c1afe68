"""Each finding on a run with its fault planted, and on one without. The clock is fake."""

import pytest
import torch
from pytest import approx
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from tests.support.device import pretend_card
from tests.support.jobs import Attempt
from tests.support.lin import LIN, Loop, layer, rows
from tests.support.towers import Delay


class Slow(torch.nn.Linear):
    """LIN, which takes `seconds` forward and backward."""

    def __init__(self, clock):
        super().__init__(64, 64, bias=False)
        self.clock, self.seconds = clock, (0, 1)

    def forward(self, x):
        return super().forward(Delay.apply(x, self.clock.sleep, self.seconds))


def run(
    clock,
    *,
    wait=0.0,
    idle=0.0,
    forward=0.0,
    save=0.0,
    padded=0,
    recompute=False,
    bf16=False,
    hang=0,
    **options,
):
    """101 steps of 1 s. The first takes no time."""
    model, mask = Slow(clock), torch.ones(8, 10, dtype=torch.long)
    mask[:, :padded] = 0
    with Meter(model, **{"peak_flops": 10 * LIN, **options}) as meter:
        for index in range(101):
            scale = bool(index)
            with meter.phase("data_wait"):
                clock.sleep(wait * scale)
            clock.sleep(idle * scale)
            with meter.step({"x": (batch := rows()), "attention_mask": mask}):
                model.seconds = forward * scale, (1 - forward) * scale
                with torch.autocast("cpu", torch.bfloat16, bf16):
                    output = checkpoint(model, batch, use_reentrant=True) if recompute else model(batch)
                output.sum().backward()
                clock.sleep(hang * (index == 50))
            if save and index % 25 == 1:
                Loop(clock).spend(meter, "checkpoint", save)
    return meter._core.details()


def found(*ranks):
    return {finding.kind: finding for finding in findings_of(Job(ranks))}


def test_a_healthy_run_gets_none(clock):
    assert found(run(clock, wait=0.02, save=0.5, padded=1)) == {}


def test_a_starved_run(clock):
    (finding,) = found(run(clock, wait=1)).values()
    assert finding.gain == approx(0.5)
    assert "50.0%" in finding.evidence and "num_workers" in finding.action


def test_a_run_that_idles_between_steps(clock):
    assert found(run(clock, idle=3))["between_steps"].gain == approx(0.75)


def test_fp32_on_a_card_with_a_far_higher_peak(clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA A100-SXM4-80GB")
    (finding,) = found(run(clock, peak_flops=None)).values()
    assert (finding.kind, finding.gain) == ("precision", approx(1 - 19.5 / 312, rel=0.001))
    assert "bf16" in finding.action and "TF32" in finding.action
    assert found(run(clock, peak_flops=None, bf16=True)) == {}


def test_fp32_on_a_card_with_nothing_faster_is_fine(clock, monkeypatch):
    pretend_card(monkeypatch, "Tesla P100-PCIE-16GB")
    assert found(run(clock, peak_flops=None)) == {}


def test_recomputation(clock):
    assert found(run(clock, recompute=True))["recomputation"].gain == approx(
        1 / 4, rel=0.001
    )  # one pass of four


def test_padding(clock):
    assert found(run(clock, padded=4))["padding"].gain == approx(
        1 - 0.6 / 0.9, rel=0.001
    )  # a tenth stays padding


def test_blocking_checkpoints(clock):
    finding = found(run(clock, save=6.25))["checkpoints"]
    assert finding.gain == approx(25 / 125) and "async_save" in finding.action


def test_the_best_interval_follows_from_the_failures_seen(clock):
    first = Attempt(clock).steps(50)
    state = first.save(2)
    first.steps(40).crash(1000)
    second = Attempt(clock, state).steps(800)
    second.save(2)
    assert list(found(second.steps(6).meter._core.details())) == ["downtime"]  # 44 s of 1,900 is too little
    second.steps(100).crash()
    third = Attempt(clock, state).steps(800)
    finding = found(third.meter._core.details())["checkpoints"]
    assert "about 60.0 s" in finding.action  # the root of 2 x 2 s a save x 900 s between failures


def test_stalls(clock):
    assert found(run(clock, hang=100))["stalls"].gain == approx(0.5)


@pytest.mark.parametrize(("dynamic", "kinds"), [(False, ["recompiles"]), (True, ["compile"])])
def test_repeated_recompiles(clock, dynamic, kinds):
    def backend(graph, inputs):
        clock.sleep(10)
        return graph.forward

    torch.compiler.reset()
    model = torch.compile(torch.nn.Sequential(layer(), torch.nn.Tanh()), backend=backend, dynamic=dynamic)
    with Meter(peak_flops=100 * LIN) as meter:
        for size in [8, 16, 24, 32, 40] * 4:
            with meter.step(batch := rows(size)):
                model(batch).sum().backward()
                clock.sleep(1)
    findings = found(meter._core.details())
    assert list(findings) == kinds
    assert [finding.gain for finding in findings.values()] == approx([10 / 30 if dynamic else 40 / 70])


@pytest.mark.parametrize(
    ("slow", "advice"),
    [({"wait": 0.5}, "num_workers"), ({"idle": 0.5}, "num_workers"), ({"forward": 0.7}, "clocks")],
)
def test_a_straggler_is_named_by_its_host(clock, monkeypatch, slow, advice):
    monkeypatch.setenv("WORLD_SIZE", "3")

    def rank(number, **faults):
        monkeypatch.setenv("RANK", str(number))
        monkeypatch.setattr("socket.gethostname", lambda: f"node-{number}")
        return run(clock, **{"forward": 0.2, **faults})

    assert found(rank(0), rank(1), rank(2)) == {}
    (finding,) = found(rank(0), rank(1, **slow), rank(2)).values()
    assert "Rank 1 on node-1" in finding.title and advice in finding.action


def test_a_peak_that_is_unknown_or_impossible(clock, monkeypatch):
    assert "200.0% of peak" in found(run(clock, peak_flops=1e6, flops_per_step=2e6))["trust"].evidence
    pretend_card(monkeypatch, "Acme X1")
    assert "calibrate" in found(run(clock, peak_flops=None))["trust"].action


def test_a_count_with_a_blind_spot():
    @torch.library.custom_op("findings::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    with Meter(peak_flops=1e12) as meter, meter.step(batch := rows()):
        layer()(batch).sum().backward()
        opaque(batch.detach())
    assert "findings::opaque" in found(meter._core.details())["trust"].evidence


def test_at_most_three_and_the_largest_gain_first(clock):
    findings = found(run(clock, wait=0.6, save=10, padded=8, recompute=True))
    gains = {kind: finding.gain for kind, finding in findings.items()}
    assert gains == approx(
        {"padding": (100 - 20 / 0.9) / 200, "data_wait": 60 / 200, "checkpoints": 40 / 200}, rel=0.001
    )
    assert list(gains) == ["padding", "data_wait", "checkpoints"]
