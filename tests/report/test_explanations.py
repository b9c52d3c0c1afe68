"""Where the verdict, the ceiling and the modules show: the terminal, the JSON, the page and `compare`."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from pytest import approx
from rich.cells import cell_len
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_meter.base.breakdown import Profile
from mfu_meter.base.quantities import parse_amount
from mfu_meter.cli import main
from mfu_meter.report.as_json import report_data
from mfu_meter.report.html import report_html
from mfu_meter.report.job import Job
from mfu_meter.report.roofline_plot import roofline_plot
from mfu_meter.report.text import job_text
from tests.support.towers import FLOPS, STEP, Tower, train

pytestmark = pytest.mark.usefixtures("toy_device")

SECONDS = {"up": (0.05, 0.11), "down": (0.05, 0.11), "head": (0.01, 0.03)}  # 1 s in all


def job_of(meter, **changes):
    return Job([replace(meter._core.details(), **changes)])


def rest_of(job):
    """The seconds of the rest of the step, and of each of its parts."""
    (row,) = (row for row in report_data(job)["waterfall"] if row["cause"] == "rest_of_step")
    return row["seconds"], {part["cause"]: part["seconds"] for part in row["parts"]}


def tower_run(clock, floor_seconds=None, **options):
    """11 steps after start-up, at an MFU of 10%. With `floor_seconds`, moving a step's bytes takes that long."""
    moved = train(Tower(clock.sleep), steps=1).snapshot().bytes_moved
    bandwidth = moved / floor_seconds if floor_seconds else 1e15
    return train(Tower(clock.sleep, **SECONDS), peak_flops=10 * STEP, memory_bandwidth=bandwidth, **options)


def test_the_rest_of_the_step_splits_into_memory_and_what_is_unexplained(clock):
    job = job_of(tower_run(clock, 0.7))
    rest, parts = rest_of(job)
    update = next(row.floor_seconds for row in job.module_rows if row.kind == "optimizer")
    assert rest == approx(11 - 12 * 0.1) == sum(parts.values())  # the first step's FLOPs count too
    assert parts == approx({"memory_traffic": 11 * (0.6 - update), "unexplained": 11 * (0.3 + update) - 0.1})


def test_a_profile_splits_it_further_without_the_profilers_own_idling(clock):
    profile = Profile(9, 2 * 0.6, 2 * 0.15, 2 * 0.05, 7.4, 1, "launch-bound", steps=2)
    _, parts = rest_of(job_of(tower_run(clock), profile=profile))
    seconds = {
        "exposed_communication": 0.15,
        "exposed_copies": 0.05,
        "idle_device": 0.2,
        "below_roofline": 0.5 - 0.1 / 11,
    }
    assert parts == approx(
        {"memory_traffic": 0, **{cause: 11 * each for cause, each in seconds.items()}}, abs=1e-6
    )


def test_a_run_that_beats_its_ceiling_says_so_and_has_no_negative_row(clock):
    job = job_of(tower_run(clock, 4))
    rest, parts = rest_of(job)
    assert min(parts.values()) >= 0 and sum(parts.values()) == approx(rest)
    text = " ".join(job_text(job).split())
    assert "MFU is 10%, above its ceiling of 2.5%" in text and "caches" in text and " -0" not in text


def test_the_terminal_has_the_verdict_the_ceiling_and_the_top_modules_on_one_screen(clock):
    lines = tower_run(clock, 0.2).report().splitlines()
    text = " ".join(" ".join(lines).split())
    assert "MFU is 10% of a possible" in text and "Ceiling" in text and "of counting and explaining" in text
    assert f"blocks.*.up 48.0% 480.0 ms {FLOPS['blocks.*.up'] / STEP:.1%}" in text
    assert len(lines) <= 40 and max(map(cell_len, lines)) <= 80


def test_the_json_has_the_snapshots_figures(clock, capsys):
    figures = tower_run(clock, 0.5, run_dir="run").snapshot()
    main(["report", "run", "--json"])
    report = json.loads(capsys.readouterr().out)
    for name in ("bytes_moved", "ceiling_mfu", "mbu", "meter_seconds"):
        assert report[name] == approx(getattr(figures, name)) and report[name] > 0
    assert report["modules"]["head"] == approx(vars(figures.modules["head"]))
    assert report["modules"] == report["ranks"][0]["modules"]


def test_a_jobs_table_is_the_mean_of_its_ranks(clock):
    ranks = [train(Tower(clock.sleep, head=(seconds, 0)))._core.details() for seconds in (1, 3)]
    report = report_data(Job([replace(each, rank=rank, closed=False) for rank, each in enumerate(ranks)]))
    head = report["modules"]["head"]
    assert (head["forward_seconds"], head["model_flops"]) == (2, FLOPS["head"])
    assert report["bytes_moved"] == 2 * ranks[0].reading.sums.bytes_moved


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_says_when_recomputation_is_only_attentions(clock, checkpointed):
    model = Tower(
        clock.sleep,
        partial(checkpoint, use_reentrant=False) if checkpointed else lambda block, x: block(x),
        **SECONDS,
    )

    def attend(x):
        heads = model(x)[None, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    job = job_of(train(model, run=attend))
    for shown in (job_text(job), report_html(job)):
        assert "recomputation" in shown and ("only fused attention" in shown) != checkpointed


def test_a_compiled_region_is_one_line_with_all_its_work(clock):
    model = Tower(clock.sleep)
    model.blocks = Tower().blocks
    model.head.seconds = (1, 1)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    job = job_of(train(model))
    torch.compiler.reset()
    (line,) = (line for line in job.module_lines if line.row.name.startswith("blocks"))
    assert line.row.is_compiled and line.flops_share == approx(1 - FLOPS["head"] / STEP)
    assert "[compiled]" in job_text(job) and "perfectly fused" in " ".join(job_text(job).split())
    assert "blocks.*.up" in report_html(job)


def test_a_modules_name_stays_text_and_inside_80_columns(clock):
    name = "<script>名前\x1b[2J" * 8
    model = nn.ModuleDict({name: Tower(clock.sleep, norm=(1, 1))})
    job = job_of(train(model, run=model[name]))
    assert max(map(cell_len, job_text(job).splitlines())) <= 80 and "\x1b" not in job_text(job)
    assert "<script>" not in report_html(job) and "&lt;script&gt;" in report_html(job)


def test_the_roofline_puts_each_module_at_its_intensity_and_speed(clock):
    job = job_of(tower_run(clock, 0.5))
    plot = roofline_plot(job)
    (x0, low), (x1, high) = plot.x_ticks[:2]
    (y0, slow), (y1, fast) = plot.y_ticks[:2]
    points = {point.line.label: point for point in plot.points}
    assert set(points) == {"blocks.*.up", "blocks.*.down", "head"}
    up, head = points["blocks.*.up"], points["head"]
    intensity = FLOPS["head"] / head.line.row.bytes_moved
    assert float(low) * (float(high) / float(low)) ** ((head.x - x0) / (x1 - x0)) == approx(
        intensity, rel=0.01
    )
    speeds = FLOPS["blocks.*.up"] / 0.48 / (FLOPS["head"] / 0.04)
    assert (up.y - head.y) / (y1 - y0) == approx(
        math.log(speeds, parse_amount(fast) / parse_amount(slow)), abs=0.01
    )
    assert report_html(job).count("<circle") == 3


def test_compare_names_the_modules_that_changed(clock, capsys):
    train(Tower(clock.sleep, **SECONDS), run_dir="a")
    train(Tower(clock.sleep, **{**SECONDS, "up": (0.2, 0.12), "head": (0.011, 0.03)}), run_dir="b")
    main(["compare", "a", "b"])
    changed = capsys.readouterr().out.split("modules that changed")[1].split("\n\n")[0]
    assert [line.split() for line in changed.splitlines()[1:]] == [
        ["blocks.*.up", "480.0", "ms", "960.0", "ms", "+100.0%", "+0.0%"]
    ]
    main(["compare", "a", "a"])
    assert "modules that changed" not in capsys.readouterr().out
