"""`report` on a folder of many runs. At $3,600 an hour, a device's second costs a dollar."""

import io
import json
import shutil
import sys

import pytest
from pytest import approx

from mfu_meter.cli import main
from tests.support.jobs import Attempt


def record(clock, folder, steps, seconds=1, pause=0, failed=False, **options):
    """MFU is 10% at a second a step."""
    options = {"run": folder.rpartition("/")[2], "price_per_hour": 3600, **options}
    run = Attempt(clock, run_dir=folder, **options)
    run.loop.steps(run.meter, steps, seconds)
    state = run.save(pause)
    run.meter.close(failed)
    clock.sleep(1)
    return state


@pytest.fixture
def report(capsys):
    def call(*arguments):
        capsys.readouterr()
        assert main(["report", *arguments]) == 0
        out, call.err = capsys.readouterr()
        return (
            json.loads(out)
            if "--json" in arguments
            else [" ".join(line.split()) for line in out.splitlines()]
        )

    return call


@pytest.fixture
def sweep(clock, monkeypatch):
    """One device for 40 s, and then three for 20 s."""
    record(clock, "runs/b", 30, pause=10)
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "3")
        record(clock, "runs/a", 10, seconds=2, failed=True, total_steps=21)


def test_the_table_has_each_run_and_totals_that_weigh_devices_and_time(sweep, report):
    # MFU is (30 x 10% + 60 x 5%) / 90, and goodput 90 / 100.
    # Effective MFU has the first steps too, as far as MFU allows: (31 + 3 x 10) x 0.1 / 100.
    assert report("runs")[:4] == [
        "run status devices time MFU goodput eff. MFU dev-hours cost left",
        "b finished 1 40.0 s 10.0% 75.0% 7.8% 0.0111 $40.00 -",
        "a failed 3 20.0 s 5.0% 100.0% 5.0% 0.0167 $60.00 20.0 s",
        "total 60.0 s 6.7% 90.0% 6.1% 0.0278 $100.00",
    ]


def test_json_and_html_add_the_runs_to_the_latest_ones_report(sweep, report, tmp_path):
    data = report("runs", "--json", "--html", "page.html")
    runs, totals = data.pop("runs"), data.pop("totals")
    assert data == report("runs/a", "--json")
    assert [(each["folder"], each["cost"]) for each in runs] == [("b", approx(40)), ("a", approx(60))]
    assert (totals["runs"], totals["cost"], totals["mfu"]) == approx((2, 100, 6 / 90))
    page = (tmp_path / "page.html").read_text()
    assert "<td>$100.00</td>" in page and "<h1>a</h1>" in page


def test_runs_are_found_deep_down_and_once_each(clock, report, tmp_path):
    for job in "01":
        record(clock, f"multirun/2026-01-02/10-00-00/{job}/mfu_runs/train", 5)
    record(clock, "elsewhere/linked", 5)
    (tmp_path / "multirun/linked").symlink_to(tmp_path / "elsewhere/linked")
    (tmp_path / "multirun/latest").symlink_to(tmp_path / "multirun/2026-01-02/10-00-00/1")
    (tmp_path / "multirun/up").symlink_to(tmp_path)
    (tmp_path / "multirun/loop").symlink_to("loop")
    assert [each["run"] for each in report("multirun", "--json")["runs"]] == ["train", "train", "linked"]
    assert report("multirun")[1].startswith("train 2026-01-02/10-00-00/0/mfu_runs/train finished")


def test_a_runs_own_folder_lists_its_earlier_runs_only_if_asked(clock, report):
    for fold in ("first", "second"):
        record(clock, "run", 5, run=fold)
    assert "mfu_meter: second" in report("run")
    assert [each["run"] for each in report("run", "--all", "--json")["runs"]] == ["first", "second"]


def test_a_run_that_was_copied_or_resumed_elsewhere_is_paid_for_once(clock, report):
    state = record(clock, "runs/first", 10, failed=True, run="same")
    shutil.copytree("runs/first", "runs/backup")
    record(clock, "runs/second", 5, state=state, run="same")
    assert report("runs", "--json")["totals"]["cost"] == approx(15)
    assert "first is not in the total, since second holds its time too." in report("runs")


def test_a_damaged_run_and_one_without_a_price_are_named(sweep, clock, report, tmp_path):
    record(clock, "runs/free", 5, price_per_hour=None)
    (tmp_path / "runs/torn").mkdir()
    (tmp_path / "runs/torn/ledger.json").write_text('{"format": "mfu')
    shutil.rmtree("runs/b/ranks")  # its ledger still has its time and cost
    lines = report("runs")
    assert "torn/ledger.json is torn" in report.err and lines[4].endswith("$100.00")
    assert "The total cost leaves out 1 of the runs, for lack of a price." in lines


def test_names_stay_text(clock, monkeypatch, tmp_path):
    for folder, name in (("a", "<b>é\x1b[2J"), ("b", "plain")):
        record(clock, f"runs/{folder}", 2, run=name)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", "runs", "--html", "page.html"]) == 0
    assert (
        b"<b>?\\x1b[2J" in out.buffer.getvalue() and "<th>&lt;b&gt;" in (tmp_path / "page.html").read_text()
    )
