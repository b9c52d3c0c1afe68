"""`compare` and `report --min-mfu` as a build's gate. The clock is fake."""

import json
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn

from mfu_meter import Meter
from mfu_meter.cli import main
from tests.support.device import pretend_card
from tests.support.jobs import Attempt, record
from tests.support.programs import ROOT
from tests.support.time import eventually


@pytest.mark.parametrize(
    ("slower", "limit", "status"),
    [(1, "10%", 0), (1.1, "10%", 0), (1.2, "10%", 1), (1.2, "0.2", 0), (1.2, "0,100", 1), (0.5, "0%", 0)],
)
def test_compare_holds_a_drop_against_a_relative_limit(cli, clock, slower, limit, status):
    record(clock, "a", [1] * 20)
    record(clock, "b", [slower] * 20)
    assert f"changed by {1 / slower - 1:+.1%}" in cli(
        "compare", "a", "b", "--max-mfu-drop", limit, status=status
    )


def test_a_faster_precision_is_no_regression_although_mfu_falls(cli, clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H200")
    record(clock, "a", [1] * 9, peak_flops=None, precision="fp32")
    record(clock, "b", [0.5] * 9, peak_flops=None, precision="bf16")
    assert "+100.0%" in cli("compare", "a", "b")


def test_across_devices_compare_goes_by_bf16_mfu(cli, clock, monkeypatch):
    for folder, name, seconds in (("a", "NVIDIA A100-SXM4-80GB", 1), ("b", "NVIDIA H200", 0.5)):
        with monkeypatch.context() as patch:
            pretend_card(patch, name)
            record(clock, folder, [seconds] * 9, peak_flops=None)
    assert f"bf16 MFU changed by {2 * 312 / 989.4 - 1:+.1%}" in cli("compare", "a", "b", status=1)


def outcome(cli, *arguments, status):
    return json.loads(cli("compare", *arguments, "--json", status=status))


@pytest.mark.parametrize(
    ("slower", "status", "word"),
    [(0.3, 0, "pass"), (1, 2, "inconclusive"), (1.2, 2, "inconclusive"), (3, 1, "regression")],
)
def test_noise_that_could_hide_a_regression_is_inconclusive(cli, clock, slower, status, word):
    """Rates of 2 and 2/3 in turn: a standard error of a sixth in each run, and so a noise of 47% of B's speed."""
    record(clock, "a", [0.5, 1.5] * 5)
    record(clock, "b", [0.5 * slower, 1.5 * slower] * 5)
    result = outcome(cli, "a", "b", status=status)
    assert (result["outcome"], result["change"]) == (word, approx(1 / slower - 1))
    assert result["noise"] == approx(2 * 2**0.5 / 6 / slower)
    assert ("Inconclusive" in cli("compare", "a", "b", status=status)) == (status == 2)
    assert outcome(cli, "a", "a", status=0)["outcome"] == "pass"


@pytest.mark.parametrize("steps", [0, 20])
@pytest.mark.parametrize("ending", ["failed", "stopped", "running"])
def test_a_run_that_did_not_finish_never_passes(cli, clock, tmp_path, ending, steps):
    """One that was killed a moment ago still reads as running."""
    record(clock, "a", [1] * 20)
    run = Attempt(clock, run_dir="b", total_steps=100).steps(steps)
    if ending == "running":
        eventually(lambda: list(tmp_path.glob("b/ranks/*.json")))
    else:
        run.meter.close(True if ending == "failed" else None)
    result = outcome(cli, "a", "b", status=1)
    assert result["outcome"] == "regression" and "did not finish" in result["reason"]


@pytest.mark.parametrize(("steps", "status"), [(10, 2), (20, 0)])
def test_a_hidden_exit_status_passes_only_with_all_the_baselines_steps(cli, clock, steps, status):
    record(clock, "a", [1] * 20)
    record(clock, "b", [1] * steps)
    Path("b.json").write_text(cli("report", "b", "--json").replace('"finished"', '"ended"'))
    cli("compare", "a", "b.json", status=status)


class Attending(nn.Module):
    def __init__(self, width, passes):
        super().__init__()
        self.embed, self.head, self.passes = nn.Embedding(10, width), nn.Linear(width, width), passes

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        return sum(self.head(x @ x.mT @ x).sum() for _ in range(self.passes))


def train(clock, folder, seconds, *, length=32, real=32, width=8, passes=1):
    model, mask = Attending(width, passes), (torch.arange(length) < real).long().repeat(4, 1)
    batch = {"input_ids": torch.zeros_like(mask), "attention_mask": mask}
    with Meter(model, run_dir=folder, peak_flops=1e9) as meter:
        for _ in range(10):
            with meter.step(batch):
                model(**batch).backward()
                clock.sleep(seconds)


@pytest.mark.parametrize("waste", [{"length": 128}, {"passes": 4}])
def test_flops_that_add_nothing_are_no_useful_work(cli, clock, waste):
    """Four times the FLOPs, or with attention far more, for the same tokens in twice the time."""
    train(clock, "lean", 1)
    train(clock, "wasteful", 2, **waste)
    assert outcome(cli, "lean", "wasteful", status=1)["change"] == approx(-0.5)
    assert outcome(cli, "wasteful", "lean", status=0)["change"] == approx(1)


def test_another_model_or_length_is_judged_by_its_flops(cli, clock):
    """A token takes 6 x (2 x length x width + width x width) FLOPs."""
    train(clock, "a", 2 * 32 * 8 + 8 * 8)
    train(clock, "wider", 2 * 32 * 16 + 16 * 16, width=16)
    train(clock, "longer", 2 * (2 * 64 * 8 + 8 * 8), length=64, real=64)
    train(clock, "wider and padded", 2 * 32 * 16 + 16 * 16, width=16, real=8)
    for folder, change in (("wider", 0), ("longer", 0), ("wider and padded", -0.75)):
        assert outcome(cli, "a", folder, status=int(change < 0))["change"] == approx(change, abs=1e-9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_is_as_good_a_baseline_as_its_folder(cli, clock, encoding):
    record(clock, "a", [1, 1.1] * 10, price_per_hour=2)
    record(clock, "b", [2, 2.2] * 10, price_per_hour=2)
    Path("a.json").write_text(cli("report", "a", "--json"), encoding)
    assert cli("compare", "a.json", "b", status=1) == cli("compare", "a", "b", status=1)


def test_a_report_from_the_first_release_is_a_baseline(cli, clock):
    path = ROOT / "tests/release/samples/report.json"
    flops_per_second = json.loads(path.read_text())["flops_per_second"]
    record(clock, "b", [2] * 10, flops_per_step=flops_per_second, attention="causal")
    Path("b.json").write_text(
        json.dumps(
            json.loads(cli("report", "b", "--json")) | {"device": json.loads(path.read_text())["device"]}
        )
    )
    assert outcome(cli, str(path), "b.json", status=1)["change"] == approx(-0.5)
    assert "share of" in cli("compare", str(path), "b.json", status=1)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "is empty"),
        ('{"format": "mfu_meter.rep', "torn"),
        ("[1]", "not in the format"),
        ('{"format": "mfu_meter.report", "version": 2}', "newer"),
        ('{"format": "mfu_meter.report", "version": 1, "mfu": "high"}', "mfu is 'high'"),
    ],
)
def test_a_file_that_is_no_report_is_refused_with_the_cause(capsys, text, says):
    Path("a.json").write_text(text)
    assert main(["compare", "a.json", "a.json"]) == 2 and says in capsys.readouterr().err


def test_runs_that_cannot_be_compared_are_inconclusive(cli, clock):
    record(clock, "a", [1] * 5)
    record(clock, "b", [1] * 5, attention="causal")
    result = outcome(cli, "a", "b", status=2)
    assert (result["outcome"], result["change"]) == ("inconclusive", None) and "attention" in result["reason"]


@pytest.mark.parametrize(("least", "status"), [("9%", 0), ("10%", 0), ("0.1", 0), ("10.1%", 1), ("0,35", 1)])
def test_min_mfu(cli, clock, least, status):
    record(clock, "run", [1] * 7)
    assert json.loads(cli("report", "run", "--json", "--min-mfu", least, status=status))["mfu"] == approx(0.1)


def test_min_mfu_passes_neither_a_crash_nor_an_unknown_mfu(cli, clock):
    Attempt(clock, run_dir="crashed").steps(5).crash()
    record(clock, "untimed", [])
    for folder in ("crashed", "untimed"):
        cli("report", folder, "--min-mfu", "1%", status=1)
