"""Ledgers that are damaged, and disks that fail."""

import errno
import json
import os
import threading
from pathlib import Path

import pytest

from mfu_meter import Meter
from mfu_meter.cli.arguments import read_job
from mfu_meter.run_dir import folder
from tests.support.jobs import Attempt, ledger_in
from tests.support.lin import Loop
from tests.support.programs import start_python
from tests.support.time import eventually


def edited(**changes):
    return lambda data: json.dumps({**json.loads(data), **changes}).encode()


DAMAGE = {
    "torn": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "not text": lambda data: b"\xff\xfe\x80",
    "a list": lambda data: b"[]",
    "deeply nested": lambda data: b"[" * 100_000,
    "another program's": lambda data: b'{"accounts": []}',
    "newer": edited(version=2),
    "a wrong type": edited(saved_at="yesterday"),
    "not a number": edited(saved_at=float("nan")),
    "negative": lambda data: data.replace(b'"restarts": 0', b'"restarts": -5'),
    "more kept than spent": lambda data: data.replace(b'"spend": {"seconds": 14', b'"spend": {"seconds": 15'),
    "a field under another name": lambda data: data.replace(b'"tokens"', b'"words"'),
    "over 16 MB": lambda data: data + b" " * 2**24,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_ledger_that_cannot_be_used_is_set_aside_whole(clock, tmp_path, warnings, damage):
    first = Attempt(clock).steps(10)
    state = first.save()
    first.steps(4).crash(6)
    path = tmp_path / "run/ledger.json"
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    second = Attempt(clock, state)
    second.meter.close()
    (kept,) = path.parent.glob("ledger.json.set-aside-*")
    assert kept.read_bytes() == damaged
    assert len([warning for warning in warnings() if str(path) in warning and kept.name in warning]) == 1
    assert second.spent() == {"step": 10, "downtime": 10}
    assert ledger_in(path.parent)["run"] == first.meter.snapshot().run


def test_the_ledger_is_written_while_the_run_goes_on_and_not_by_its_thread(clock, tmp_path, monkeypatch):
    writers, replace = set(), os.replace
    monkeypatch.setattr(
        Path, "replace", lambda *paths: writers.add(threading.current_thread()) or replace(*paths)
    )
    run = Attempt(clock)
    for steps in (3, 6):
        run.steps(3)
        eventually(lambda: ledger_in(tmp_path / "run")["totals"]["kept"]["spend"]["seconds"] == steps)  # noqa: B023
    run.save()
    run.meter.close()
    assert writers and threading.current_thread() not in writers


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_keeps_the_last_ledger(clock, tmp_path, monkeypatch, warnings, code):
    """Simulated, since root may write anywhere."""

    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    first = Attempt(clock).steps(5)
    state = first.save()
    first.steps(2).crash()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(os, "fsync", refuse)
    second = Attempt(clock, state).steps(5)
    second.meter.close()
    assert (second.spent(), len(warnings())) == ({"step": 10, "lost": 2}, 1)
    assert second.meter.snapshot().errors > 0
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_run_dir_that_cannot_be_made_costs_one_warning(clock, tmp_path, warnings):
    (tmp_path / "run").write_text("a file")
    run = Attempt(clock).steps(3)
    run.meter.close()
    assert (run.spent(), len(warnings()), (tmp_path / "run").read_text()) == ({"step": 3}, 1, "a file")


@pytest.mark.slow
def test_a_filesystem_that_hangs_stalls_neither_training_nor_exit(clock, tmp_path, warnings):
    (tmp_path / "run").mkdir()
    os.mkfifo(tmp_path / "run/ledger.json")  # opening it blocks for good
    run = Attempt(clock).steps(3)
    run.save()
    run.meter.close()
    assert run.spent() == {"step": 3}
    assert "slow to answer" in warnings()[0]


def test_a_ledger_that_arrives_late_is_still_taken_in(clock, monkeypatch):
    first = Attempt(clock).steps(5)
    state = first.save()
    first.steps(2).crash(3)
    answered, read = threading.Event(), folder.Folder.read_ledger
    monkeypatch.setattr(folder.Folder, "read_ledger", lambda self: answered.wait() and read(self))
    second = Attempt(clock, state).steps(1)
    assert second.spent() == {"step": 6, "downtime": 5}
    answered.set()
    eventually(lambda: second.spent() == {"step": 6, "lost": 2, "downtime": 3})


def test_a_second_live_job_leaves_the_firsts_folder_alone(clock, tmp_path, warnings):
    script = "import mfu_meter\nwith mfu_meter.Meter(run_dir='run', run='first') as m:\n input()"
    with start_python("-c", script, stdin=-1) as first:
        assert ledger_in(tmp_path / "run")["run"] == "first"
        second = Attempt(clock, run="second").steps(4)
        second.meter.close()
        first.communicate("\n")
    (beside,) = (tmp_path / "run").glob("job-*")
    assert (read_job("run").first.run, read_job(str(beside)).first.run) == ("first", "second")
    assert (second.spent(), second.meter.snapshot().restarts) == ({"step": 4}, 0)
    assert ["another live job" in warning for warning in warnings()] == [True]


def test_two_meters_of_one_process_are_two_jobs(clock, tmp_path):
    with Meter(run_dir="run", run="first") as first, Meter(run_dir="run", run="second") as second:
        Loop(clock).steps(first, 1), Loop(clock).steps(second, 1)
    assert {ledger_in(path.parent)["run"] for path in tmp_path.rglob("ledger.json")} == {"first", "second"}
