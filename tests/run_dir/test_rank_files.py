"""Folders in which some rank's file is stale, damaged, repeated or newer."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter import Meter
from mfu_meter.cli import main
from mfu_meter.goodput.state import Ledger
from mfu_meter.goodput.totals import Totals
from mfu_meter.run_dir.folder import Folder
from mfu_meter.snapshot import Details
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import Step
from mfu_meter.timing.sums import Sums
from tests.support.lin import Loop

FOLDER = Folder(Path("run"))
START = 1_800_000_000


def write(rank, steps=100, end="finished", *, startup=10, skew=0, launch="a", restarts=0, ranks=2):
    """A rank at $1 a second that starts up, and then takes steps of 1 s and 8 samples, at 40% MFU."""
    sums = Sums()
    sums.add(Step(flops=4e9, peak_flops=1e10, samples=8), steps, steps, steps, steps)
    reading = Reading({"startup": startup, "step": steps}, sums=sums)
    totals = replace(Totals.of_process(reading, ranks, 3600), restarts=restarts)
    details = Details("job", launch, rank, ranks, reading=reading, totals=totals, precision="bf16")
    taken_at, finished = START + steps + skew, end == "finished"
    FOLDER.write_rank(replace(details, taken_at=taken_at, closed=end != "open", finished=finished))
    if rank == 0:
        FOLDER.write_ledger(Ledger("job", "id", launch, taken_at, totals, finished))
    return Path(f"run/ranks/{launch}-{rank}.json")


@pytest.fixture
def report(capsys, monkeypatch):
    """The JSON at a second of the job, with `left_out` as each file's kind. Just those must be on stderr."""

    def read(at=10_000):
        monkeypatch.setattr("time.time", lambda: START + at)
        assert main(["report", "run", "--json"]) == 0
        out, err = capsys.readouterr()
        data = json.loads(out)
        for file, line in zip(data["left_out"], err.splitlines(), strict=True):
            assert f"{file['file']} {file['reason']}" in line
        return {**data, "left_out": {Path(file["file"]).stem: file["kind"] for file in data["left_out"]}}

    return read


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "torn": ("damaged", lambda path: path.write_text(path.read_text()[:200])),
    "empty": ("damaged", lambda path: path.write_text("")),
    "a folder": ("damaged", lambda path: path.unlink() or path.mkdir()),
    "a link to itself": ("damaged", lambda path: path.unlink() or path.symlink_to(path.name)),
    "a wrong type": ("damaged", edit('"steps": 100', '"steps": "many"')),
    "newer": ("newer", edit('"version": 1', '"version": 2')),
    "too few steps": ("inconsistent", edit('"steps": 100', '"steps": 7')),
    "too few ranks": ("inconsistent", edit('"world_size": 2', '"world_size": 0')),
}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_used_is_named_and_the_rest_reported(report, damage, rank):
    kind, spoil = DAMAGE[damage]
    spoil([write(0), write(1)][rank])
    data = report()
    assert (data["left_out"], data["samples"], data["steps"]) == ({f"a-{rank}": kind}, 800, 100)


@pytest.mark.parametrize("damage", ["torn", "newer"])
def test_with_no_usable_file_the_ledger_gives_time_and_steps_are_unknown(report, damage):
    write(0, 50, launch="old", ranks=1)
    DAMAGE[damage][1](write(0, ranks=1))
    data = report()
    assert data["left_out"] == {"a-0": DAMAGE[damage][0], "old-0": "earlier"}
    assert (data["steps"], data["ranks"], data["mfu"], data["wall_seconds"]) == (None, [], None, 110)


@pytest.mark.parametrize("line", ["report run", "compare run run", "plan run"])
def test_a_run_whose_figures_do_not_fit_together_gets_one_line(capsys, line):
    DAMAGE["too few steps"][1](write(0, ranks=1))
    assert main(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert "a-0.json" in said and "more steps are timed than were taken" in said


@pytest.mark.parametrize("name", ["a-0 - Copy", "a-0 (1)", "a-1.sync-conflict", "Copy of a-0", "z-9"])
@pytest.mark.parametrize("steps", [60, 100])
def test_a_copy_counts_once(report, name, steps):
    shutil.copy(write(0, steps), f"run/ranks/{name}.json")
    write(0), write(1)
    data = report()
    assert (data["left_out"], data["samples"]) == ({name: "duplicate"}, 1600)


@pytest.mark.parametrize("skew", [0, -3600, 3600])
@pytest.mark.parametrize("stale", [0, 1])
@pytest.mark.parametrize(("end", "at", "status"), [("finished", 101, "silent"), ("open", 101, "running")])
def test_a_rank_that_stopped_writing_sets_no_figure(report, stale, skew, end, at, status):
    write(stale, 20, "open", skew=skew), write(1 - stale, 100, end)
    data = report(at)
    assert (data["left_out"], data["status"], data["steps"]) == ({f"a-{stale}": "stale"}, status, 100)
    assert (data["wall_seconds"], data["goodput"], data["cost"]) == approx((110, 100 / 110, 2 * 110))


@pytest.mark.parametrize("skew", [0, -3600, 100_000])
@pytest.mark.parametrize("startup", [10, 500])
def test_the_files_of_a_killed_job_are_not_stale_whatever_the_clocks_and_starts(report, skew, startup):
    write(0, 100, "open", startup=startup), write(1, 97, "open", skew=skew)
    data = report()
    assert (data["left_out"], data["status"], data["samples"]) == ({}, "silent", 8 * 197)


def test_a_file_from_a_short_jobs_first_moment_does_not_set_its_wall_time(report):
    write(0, 3, startup=1), write(1, 0, "open", startup=1)
    assert report()["wall_seconds"] == 4


def test_a_rank_that_began_later_and_writes_now_is_not_stale(report):
    write(0, 100, "open"), write(1, 40, "open", skew=60)
    assert report(at=101)["left_out"] == {}


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize(("end", "status"), [("finished", "finished"), ("open", "running")])
def test_a_rank_that_finished_early_adds_its_work_but_not_its_wall_time(report, early, end, status):
    write(early, 20), write(1 - early, 100, end)
    data = report(at=101)
    assert (data["left_out"], data["status"], data["samples"], data["steps"]) == ({}, status, 8 * 120, 100)
    assert (data["wall_seconds"], data["cost"]) == approx((110, 2 * 110))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("end", "steps", "status"), [("failed", 100, "failed"), ("failed", 20, "failed"), ("open", 99, "silent")]
)
def test_a_job_has_finished_only_if_each_rank_has(report, rank, end, steps, status):
    write(rank, steps, end), write(1 - rank)
    assert report()["status"] == status


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_earlier_launch_is_left_out_though_its_clock_was_ahead(report, has_ledger):
    write(1, 500, "failed", launch="old", skew=3600)
    write(0, restarts=1), write(1, restarts=1)
    if not has_ledger:
        FOLDER.ledger_path.unlink()
    data = report()
    assert (data["left_out"], data["status"], data["samples"]) == ({"old-1": "earlier"}, "finished", 1600)


def test_a_restart_in_which_rank_0_cannot_write_is_still_the_latest(report):
    write(0, 500, "open", launch="old"), write(1, restarts=1)
    assert report()["left_out"] == {"old-0": "earlier"}


def test_an_earlier_attempt_under_the_same_launch_is_left_out(report):
    write(3, 500, "failed", ranks=4, restarts=1), write(1, 500, "failed"), write(0, restarts=1)
    data = report()
    assert (data["left_out"], data["wall_seconds"]) == ({"a-1": "earlier", "a-3": "earlier"}, 110)


@pytest.mark.parametrize("line", ["report run", "report run --html", "compare run run", "plan run"])
def test_every_command_names_the_file(capsys, line):
    write(0), write(1, 20, "open")
    assert main(line.split()) == line.startswith("compare")  # which passes no run that has lost a rank
    out, err = capsys.readouterr()
    assert "run/ranks/a-1.json is stale: rank 1 stopped writing 80.0 s before" in err
    assert "ranks/a-1.json" in out or not line.startswith("report")


def test_the_text_names_five_files_and_counts_the_rest(capsys):
    for rank in range(8):
        write(rank, 20 if rank else 100, "open", ranks=8)
    main(["report", "run"])
    out, err = capsys.readouterr()
    assert (out.count("is stale"), err.count("is stale")) == (5, 7) and "2 more files" in out


@pytest.mark.parametrize(
    ("steps", "end", "says"),
    [
        (99, "open", "finished after 100.0 s, 100 steps MFU"),  # it is about to close
        (100, "failed", "failed after"),
        (20, "open", "some ranks went silent, and the others finished after 100.0 s"),
    ],
)
def test_the_closing_summary_judges_its_peers_files(clock, monkeypatch, warnings, steps, end, says):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with Meter(run_dir="run", peak_flops=1e9) as meter:
        Loop(clock).steps(meter, 100)
    launch = json.loads(FOLDER.ledger_path.read_text())["launch"]
    name = write(1, steps, end, startup=1, launch=launch).name
    text = " ".join(meter.report().split())
    assert says in text
    assert (name in text, [name in warning for warning in warnings()]) == (
        (True, [True]) if steps == 20 else (False, [])
    )
