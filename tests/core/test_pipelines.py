"""`torch.distributed.pipelining` on real gloo processes. Sleeps stand for the stages' work."""

import json
import sys
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from mfu_meter.report.as_json import report_data
from mfu_meter.report.text import job_text
from tests.core.pipeline_script import LENGTH, ROWS, SCHEDULES, STEPS, WIDTH
from tests.support.programs import run_python, torchrun

SCRIPT = Path(__file__).with_name("pipeline_script.py")
STAGE = STEPS * 3 * 2 * ROWS * LENGTH * WIDTH * WIDTH  # one stage's FLOPs in a run
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def run_ranks(folder, ranks):
    run_python(SCRIPT, folder, ranks, env=LOOPBACK)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(folder, 2)


def assert_counted_once(figures, stages_per_rank=1):
    for each in figures:
        assert (each["steps"], each["optimizer_steps"], each["errors"]) == (STEPS, STEPS, 0)
        assert (each["model_flops"], each["flops_exact"]) == (stages_per_rank * STAGE, True)
    assert sum(each["samples"] for each in figures) == STEPS * ROWS
    assert sum(each["tokens"] or 0 for each in figures) == STEPS * ROWS * LENGTH


# They are one test, so that two test workers do not each run the processes.
@pytest.mark.slow
def test_two_ranks(ranks, folder):
    for name, (_, stages_per_rank) in SCHEDULES.items():
        for way in ("attach", "step"):
            assert_counted_once([rank[f"{name} {way}"] for rank in ranks], stages_per_rank)
            assert all(rank[f"{name} {way}"]["weights"] == rank[f"{name} plain"]["weights"] for rank in ranks)
    for name in ("compiled", "evaluates", "replicas"):
        assert_counted_once([rank[name] for rank in ranks])
    assert all(rank["evaluates"]["seconds"]["eval"] > 0 for rank in ranks)
    assert [rank["replicas"]["samples"] for rank in ranks] == [STEPS * ROWS / 2] * 2
    check_bubbles(ranks)
    check_report(folder / "1f1b", ranks, "1f1b uneven", "Stage 1, on rank 1")
    check_report(folder / "interleaved", ranks, "interleaved uneven", "Stage 2, on rank 0")


def check_bubbles(ranks):
    """The stopwatch has only the sleeps. A stage's other work, which a busy machine slows, is no bubble either."""
    for name in [*(f"{each} timed" for each in SCHEDULES), "1f1b uneven", "interleaved uneven"]:
        for rank in ranks:
            assert -0.1 < rank[name]["pipeline_bubble"] - rank[name]["planted_bubble"] < 0.03, name


def check_report(run_dir, ranks, name, slow):
    job = read_job(str(run_dir))
    data, figures = report_data(job), [rank[name] for rank in ranks]
    assert data["goodput"] == approx(figures[0]["goodput"])
    assert (data["samples"], data["tokens"]) == (STEPS * ROWS, STEPS * ROWS * LENGTH)
    assert data["cost_per_million_tokens"] == approx(1e6 * data["cost"] / data["tokens"])
    assert data["tokens_per_second"] == approx(figures[0]["tokens_per_second"])
    assert data["pipeline_bubble"] == approx(sum(each["pipeline_bubble"] for each in figures) / 2, abs=0.03)
    assert f"{slow}, holds the pipeline up" in [each["title"] for each in data["findings"]]
    assert "straggler" not in [each["kind"] for each in data["findings"]]
    assert "8 micro-batches would make a step up to" in " ".join(job_text(job).split())


@pytest.mark.slow
def test_a_middle_stage_is_given_no_batch(tmp_path):
    ranks = run_ranks(tmp_path, 3)
    for name in ("1f1b attach", "1f1b step", "replicas"):
        assert_counted_once([rank[name] for rank in ranks])


@pytest.mark.slow
def test_a_script_under_run(tmp_path):
    Path("train.py").write_text(
        "import torch.distributed as dist\n"
        "from tests.core.pipeline_script import train\n"
        "dist.init_process_group('gloo')\n"
        "train('interleaved', 'plain')\n"
    )
    torchrun("-m", "mfu_meter", "run", "--run-dir", "run", "--peak-flops", "1e9", "train.py", env=LOOPBACK)
    assert_counted_once(report_data(read_job("run"))["ranks"], stages_per_rank=2)
