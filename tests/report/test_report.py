import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from pytest import approx
from rich.cells import cell_len
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from mfu_meter.cli import main
from mfu_meter.report.html import report_html
from mfu_meter.report.job import Job
from mfu_meter.report.text import print_report
from tests.support.jobs import Attempt
from tests.support.lin import LIN, Loop, rows
from tests.support.programs import NOTHING, run_python
from tests.support.time import eventually

HOSTILE = '<script>alert("x")</script> [bold]$run \x1b[2J名前' * 4


def eventful(clock, **options):
    """1,000 s at $1 a second. Each step is 1 s of passes and 0.25 s of optimizer, and half a second at peak."""

    def attempt(state, steps):
        loop, meter = Loop(clock), Meter(run_dir="run", peak_flops=2e6, **options)
        loop.optimizer.register_step_pre_hook(lambda *args: clock.sleep(0.25))
        if state:
            meter.load_state_dict(state)
        clock.sleep(8.75)
        for index in range(steps + 1):
            with meter.step(batch := rows(), tokens=1000, flops=1e6):
                clock.sleep(1)
                checkpoint(loop.model, batch, use_reentrant=True).sum().backward()
                loop.optimizer.step()
            loop.spend(meter, "data_wait", 0.25 * bool(index))
            if index == 160 and not state:
                with meter.phase("checkpoint"):
                    clock.sleep(30)
                    saved.append(meter.state_dict())
        return meter

    saved = []
    attempt(None, 200)._core.close(failed=True)
    clock.sleep(100)
    meter = attempt(saved[0], 320)
    Loop(clock).spend(meter, "eval", 70)
    meter.close()
    return meter


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert main(["report", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_waterfall_adds_up_and_prices_each_cause(clock, capsys):
    eventful(clock, price_per_hour=3600)
    report = as_json(capsys, "run", "--json")
    useful = (161 + 321) * 0.5
    seconds = {
        "downtime": 100,
        "lost": 40 * 1.25,
        "startup": 2 * 10,
        "compile": 0,
        "checkpoint": 30,
        "eval": 70,
        "stall": 0,
        "data_wait": 520 * 0.25,
        "other": 0,
        "shutdown": 0,
        "optimizer": 480 * 0.25,
        "recomputation": 480 / 4,
        "rest_of_step": 480 * 3 / 4 - useful,
        "effective_mfu": useful,
    }
    assert sum(seconds.values()) == 1000
    assert {part["cause"]: 1000 * part["share"] for part in report["waterfall"]} == approx(seconds)
    assert {part["cause"]: part["cost"] for part in report["waterfall"]} == approx({**seconds, "downtime": 0})
    assert (report["version"], report["status"], report["cost"]) == (1, "finished", approx(900))
    assert report["cost_per_million_tokens"] == approx(900 / 0.482)
    assert report["cost_per_exaflop"] == approx(900 / (482e6 / 1e18))


def test_the_full_summary_says_the_same_as_the_command(clock, capsys):
    meter = eventful(clock, summary="full")
    summary = capsys.readouterr().out.split("\nmfu_meter: ")[-1]
    main(["report", "run"])
    assert f"mfu_meter: {summary}" == meter.report() + "\n" == capsys.readouterr().out.lstrip()
    text = " ".join(summary.split())
    mfu = 320 * 0.5 / (320 * 1.25 + 319 * 0.25)  # of the second attempt
    assert f"MFU {mfu:.1%} goodput 60.0% effective MFU 24.1%" in text
    assert "0.2500 device-hours" in text and "$" not in text
    assert "1 MFLOP a step, as given" in text and "2 MFLOP/s for fp32, as given by peak_flops" in text


def test_users_text_stays_text_and_inside_80_columns(clock, tmp_path):
    run = Attempt(clock, run=HOSTILE, price_per_hour=1e12).steps(30)
    run.loop.spend(run.meter, HOSTILE, 1e7)
    run.meter.close()
    assert max(map(cell_len, run.meter.report().splitlines())) <= 80
    assert "\x1b" not in run.meter.report() and "[bold]" in run.meter.report()

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda tag, attributes: tags.add(tag)), texts.append
    assert main(["report", "run", "--html", "page.html"]) == 0
    parser.feed(page := (tmp_path / "page.html").read_text())
    assert "svg" in tags and not tags & {"script", "link", "img"} and not re.search(r"https?:|url\(", page)
    assert any('<script>alert("x")</script> [bold]$run' in text for text in texts)


def test_run_phase_host_device_and_op_names_stay_text_in_the_page(clock):
    ranks = []
    for rank, wait_seconds in enumerate([0, 2]):  # rank 1 is a straggler, so that its host is named
        loop = Loop(clock)
        with Meter(run="<x-run>", peak_flops=10 * LIN) as meter:
            for _ in range(10):
                loop.spend(meter, "data_wait", wait_seconds)
                loop.steps(meter, 1)
            loop.spend(meter, "<x-phase>{{ 6 * 7 }}", 1)
        names = {"hostname": "<x-host>", "device": "<x-device>", "uncounted_ops": ("<x-op>",)}
        ranks.append(replace(meter._core.details(), rank=rank, world_size=2, **names))
    page = report_html(Job(ranks))
    assert "<x-" not in page and "{{ 6 * 7 }}" in page
    assert set(re.findall(r"&lt;x-(\w+)&gt;", page)) == {"run", "phase", "host", "device", "op"}


def test_the_pages_bars_step_down_from_the_whole(clock):
    page = report_html(Job([eventful(clock)._core.details()]))
    bars = re.findall(r"margin-left:([\d.]+)%;width:([\d.]+)%", page)
    # Of 1,000 s, 100 are downtime and 50 are lost work, and 241 remain.
    assert [*bars[:2], bars[-1]] == [("90.00", "10.00"), ("85.00", "5.00"), ("0.00", "24.10")]


@pytest.mark.slow
def test_only_the_page_imports_jinja2(clock):
    Attempt(clock).steps(3).meter.close()
    script = """
import sys
from mfu_meter.cli import main
main(["report", "run", "--json", "report.json"])
assert "jinja2" not in sys.modules
from mfu_meter import Meter  # torch may import jinja2 for itself
Meter(summary=True).close()
assert "mfu_meter.report.html" not in sys.modules
"""
    run_python("-c", script, imported=NOTHING)


def test_the_chart_covers_earlier_attempts_with_a_gap(clock, capsys):
    eventful(clock)
    main(["report", "--html", "run"])
    line = re.search(r'class="line" d="([^"]*)"', capsys.readouterr().out)[1]
    assert line.count("M") == 2


def test_an_output_that_cannot_carry_bars_gets_plain_ones(clock, monkeypatch):
    report = Attempt(clock, run="名前").steps(3).meter.report()
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    print_report(report)
    output.seek(0)
    assert "####" in output.read()


@pytest.mark.parametrize(
    ("encoding", "printed"),
    [("ascii", "caf? ?? ##"), ("cp1252", "café ?? ##"), ("cp437", "café ?? ##"), ("utf-8", "café 名前 ██")],
)
def test_the_report_is_printed_in_any_encoding(monkeypatch, encoding, printed):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), encoding))
    print_report("café 名前 ██")
    output.seek(0)
    assert output.read().strip() == printed


@pytest.mark.parametrize(("age", "status"), [(0, "running"), (3600, "silent")])
def test_a_live_or_killed_run_has_a_report(clock, capsys, monkeypatch, tmp_path, age, status):
    Attempt(clock).steps(9)
    monkeypatch.setattr("time.time", lambda: clock.epoch + clock.now + age)
    eventually(
        lambda: list(tmp_path.glob("run/ranks/*.json")) and as_json(capsys, "--json", "run")["steps"] == 10
    )
    report = as_json(capsys, "--json", "run")
    assert (report["status"], report["mfu"]) == (status, approx(0.1))


def test_ranks_are_merged_and_the_lowest_goodput_is_the_jobs(clock, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, (wait, seconds) in enumerate([(0, 2), (1, 1)]):
        monkeypatch.setenv("RANK", str(rank))
        run = Attempt(clock, price_per_hour=3600)
        for _ in range(10):
            run.loop.spend(run.meter, "data_wait", wait)
            run.loop.steps(run.meter, 1, seconds)
        run.meter.close()
    report = as_json(capsys, "run", "--json")
    assert (report["model_flops"], report["samples"], len(report["ranks"])) == (22 * LIN, 22 * 8, 2)
    assert (report["mfu"], report["goodput"], report["cost"]) == approx((0.05, 0.5, 2 * 20))
    assert sum(part["share"] for part in report["waterfall"]) == approx(1)


def test_a_run_that_never_took_a_step_has_a_report_too(clock, capsys):
    with Meter(run_dir="run") as meter:
        clock.sleep(5)
    assert "no step was seen" in meter.report()
    assert as_json(capsys, "run", "--json")["seconds"]["startup"] == 5
    assert main(["report", "run", "--html"]) == 0
