"""Traces from real GPUs, against the figures that come with them. docs/internals/profiles.md has their sources."""

import ast
import csv
import os
from functools import cache
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.explain.traces.analysis import analyze
from mfu_meter.explain.traces.files import read_trace
from mfu_meter.explain.traces.ranks import slowest_of

FOLDER = Path(os.environ.get("GPU_TRACES_DIR", "")).absolute()
pytestmark = pytest.mark.skipif(not os.environ.get("GPU_TRACES_DIR"), reason="needs GPU_TRACES_DIR")

VERDICTS = {
    "a100_ddp_2ranks_rank0": "launch-bound",  # idle for three quarters of the time
    "job128_rank0_shapes": "launch-bound",  # idle for twice as long as communication is exposed
    "job128_rank1_shapes": "launch-bound",
    "mi250_toy_train": "launch-bound",
    "mi300_resnet_ddp_checkpointed": "communication-bound",  # a batch of 10 on each of 8 ranks
    "h100_qwen_forward": "memory-bound",  # eager norms and rotary embeddings take twice the matmuls' time
    "h100_bert_launch_bound": "launch-bound",
    "mi300_compiled": "compute-bound",
    "vllm_decode_graph": "memory-bound",  # decoding 32 tokens at a time
}
# The published kinds leave out kernels with no launch record, and call replayed ones "other".
PARTLY_BY_NAME = {"mi300_resnet_ddp_checkpointed", "h100_qwen_forward", "vllm_decode_graph"}


@cache
def analysis_of(name):
    return analyze(read_trace(FOLDER / f"{name}.json.gz"))


def published_rows(name):
    lines = (FOLDER / "README.md").read_text().splitlines()
    return [
        [cell.strip() for cell in line.split("|")[2:-1]] for line in lines if line.startswith(f"| {name} |")
    ]


@pytest.mark.parametrize("name", VERDICTS)
def test_the_times_are_the_published_ones(name):
    (row,) = (row for row in published_rows(name) if row[0].startswith("all"))
    profile = analysis_of(name).profile
    parts = ("total", "compute", "exposed_communication", "exposed_copy", "idle", "communication")
    got = [1e3 * getattr(profile, f"{part}_seconds") for part in parts]
    assert got == approx([float(cell) for cell in row[2:8]], abs=0.001)  # they are given to the microsecond
    assert sum(got[1:5]) == approx(got[0])


@pytest.mark.parametrize("name", VERDICTS)
def test_the_kinds_are_the_published_ones(name):
    published = [float(cell) for cell in published_rows(name)[-1]]
    got = [1e3 * seconds for seconds in analysis_of(name).profile.kernel_seconds.values()]
    if name in PARTLY_BY_NAME:
        assert all(ours > theirs - 0.001 for ours, theirs in zip(got[:3], published[:3], strict=True))
    else:
        assert got == approx(published, abs=0.001)


@pytest.mark.parametrize(("name", "verdict"), VERDICTS.items())
def test_the_verdict(name, verdict):
    assert analysis_of(name).profile.verdict == verdict


def test_the_rank_with_the_longer_embedding_kernels_is_the_slowest():
    assert slowest_of([analysis_of(f"job128_rank{rank}_shapes") for rank in (0, 1)]).rank == 1


@pytest.mark.parametrize("name", sorted({*PARTLY_BY_NAME, "h100_bert_launch_bound", "mi300_compiled"}))
def test_each_matmul_has_the_flops_bytes_calls_and_time_that_tracelens_gives(name):
    with (FOLDER / "expected" / name / "GEMM.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if name == "vllm_decode_graph":  # TraceLens has the replayed graph's shapes from a second trace
        rows = [row for row in rows if row["name"] == "aten::mm"]
    ours = {
        (each.shape.op, each.shape.m, each.shape.k, each.shape.n): each for each in analysis_of(name).matmuls
    }
    assert len(ours) == len(rows) > 0
    for row in rows:
        left, right = ast.literal_eval(row["Input Dims_first"])[row["name"] == "aten::addmm" :][:2]
        matmul = ours[row["name"], left[-2], left[-1], right[-1]]
        assert matmul.shape.flops == round(1e9 * float(row["GFLOPS_first"]))
        assert matmul.shape.bytes_moved == round(2**20 * float(row["Data Moved (MB)_first"]))
        assert matmul.calls == int(row["name_count"])
        assert 1e6 * matmul.seconds == approx(float(row["Kernel Time (µs)_sum"]), abs=0.1)
        assert not matmul.is_above_roofline
