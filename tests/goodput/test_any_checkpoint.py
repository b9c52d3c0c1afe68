"""Saves and resumes that tell the meter nothing, whatever library writes the files."""

import json
import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from pytest import approx

from mfu_meter import Meter, attach
from mfu_meter.cli.arguments import read_job
from tests.support.jobs import Attempt
from tests.support.programs import TRAINERS, run_python

SCRIPT = Path(__file__).with_name("saving.py")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["attach", "run"])
@pytest.mark.parametrize(
    "library", ["torch", "synced", "safetensors", "distributed", "asynchronous", "accelerate", "pickle"]
)
def test_save_time_and_lost_time_match_a_stopwatch(library, way):
    command = *(("-m", "mfu_meter", "run") if way == "run" else ()), SCRIPT, library, way
    variables = {
        "MFU_METER_RUN_DIR": "run",
        "MFU_METER_PEAK_FLOPS": "1e12",
        "MFU_METER_MEMORY_BANDWIDTH": "1e11",
    }
    # On a busy machine, the thread that follows a save may wait for a core. So it gets 40 ms, and a second try.
    for folder in map(Path, ("first", "second")):
        folder.mkdir()
        for status in (1, 0):
            run_python(*command, status=status, env=variables, imported=TRAINERS, cwd=folder)
        totals, stopwatch = (
            read_job(f"{folder}/run").totals,
            json.loads((folder / "stopwatch.json").read_text()),
        )
        assert (totals.restarts, totals.checkpoints, totals.kept.optimizer_steps) == (1, 2, 4 + 2)
        booked = {phase: totals.by_phase[phase].seconds for phase in stopwatch}
        if booked == (expected := approx(stopwatch, rel=0.05, abs=0.04)):
            break
    assert booked == expected


class Job:
    """Its steps take a second each, but for the first, which takes none."""

    def __init__(self, clock, optimizer=torch.optim.Adam, width=64, run_dir="run", **options):
        self.clock, self.width, self.model = clock, width, torch.nn.Linear(width, 64)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.meter = attach(self.model, self.optimizer, run_dir=run_dir, peak_flops=1e12, **options)

    def steps(self, count, seconds=1):
        for _ in range(count):
            self.model(torch.randn(8, self.width)).square().mean().backward()
            self.clock.sleep(seconds)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def saved(self, *parts):
        data = pickle.dumps({part: getattr(self, part).state_dict() for part in parts})
        Path("saved").write_bytes(data)
        return data

    def loading(self, data, parts=None):
        for part, state in pickle.loads(data).items():
            if parts is None or part in parts:
                getattr(self, part).load_state_dict(state)
        return self

    def ending(self, failed=True):
        self.meter.close(failed=failed)
        shot = self.meter.snapshot()
        return shot.restarts, round(shot.seconds["step"], 6), round(shot.seconds["lost"], 6)


@pytest.mark.parametrize(
    ("parts", "optimizer"),
    [
        (["model"], torch.optim.SGD),
        (["optimizer"], torch.optim.Adam),
        (["scheduler"], torch.optim.SGD),
        (["model", "optimizer", "scheduler"], torch.optim.AdamW),
    ],
)
@pytest.mark.parametrize("chosen", range(3))
def test_what_was_restored_shows_which_checkpoint_it_is(clock, parts, optimizer, chosen):
    first = Job(clock, optimizer).steps(1, 0)
    checkpoints = [first.steps(10).saved("model", *parts) for _ in range(3)]
    first.steps(5).ending()
    kept = 10 * (chosen + 1)
    assert Job(clock, optimizer).loading(checkpoints[chosen], parts).steps(1, 0).ending() == (
        1,
        kept,
        35 - kept,
    )


def test_a_save_that_was_not_seen_is_placed_by_the_optimizers_count(clock):
    first = Job(clock).steps(1, 0)
    saved = first.steps(40).saved("optimizer")
    first.steps(60).ending()
    assert Job(clock).loading(saved).steps(1, 0).ending() == approx((1, 40, 60), abs=1)


@pytest.mark.parametrize(("restore", "kept"), [(None, 0), (torch.bfloat16, 10)])
def test_weights_that_match_no_save_were_drawn_anew_or_rounded(clock, restore, kept):
    first = Job(clock).steps(1, 0)
    weights = pickle.loads(first.steps(10).saved("model"))["model"]
    first.steps(5).ending()
    second = Job(clock)
    if restore:
        second.model.load_state_dict({name: each.to(restore) for name, each in weights.items()})
    assert second.steps(1, 0).ending() == (1, kept, 15 - kept)


def test_a_later_launch_can_go_back_past_an_earlier_resume(clock):
    first = Job(clock).steps(1, 0)
    old, new = (first.steps(10).saved("model", "optimizer") for _ in range(2))
    first.ending()
    assert Job(clock).loading(new).steps(1, 0).steps(7).ending() == (1, 27, 0)
    assert Job(clock).loading(old).steps(1, 0).ending() == (2, 10, 17)


def test_a_chain_with_a_folder_for_each_job_is_one_run(clock):
    saved, names = pickle.dumps({}), set()
    for number in range(3):
        job = Job(clock, run_dir=f"runs/{4711 + number}").loading(saved).steps(1, 0)
        saved = job.steps(10).saved("model")
        assert job.steps(4).ending() == (number, 10 * number + 14, 4 * number)
        names.add(job.meter.snapshot().run)
    assert len(names) == 1


@pytest.mark.parametrize("change", ["model", "script"])
def test_another_training_in_the_folder_is_a_new_run(clock, monkeypatch, change):
    Job(clock).steps(1, 0).steps(10).ending()
    if change == "script":
        monkeypatch.setattr("sys.argv", ["resnet.py"])
    assert Job(clock, width=32 if change == "model" else 64).steps(1, 0).steps(3).ending() == (0, 3, 0)
    (earlier,) = Path("run/earlier").iterdir()
    assert read_job(str(earlier)).totals.kept.spend.seconds == 10


def test_fine_tuning_a_finished_runs_checkpoint_is_a_new_run(clock, monkeypatch):
    first = Attempt(clock).steps(10)
    state = first.save()
    first.meter.close()
    clock.sleep(30 * 86400)
    monkeypatch.setattr("sys.argv", ["fine_tune.py"])
    assert Attempt(clock, state).steps(2).spent() == {"step": 2}


def test_reading_the_weights_for_an_average_is_no_save(clock):
    job = Job(clock).steps(1, 0)
    for _ in range(20):
        deepcopy(job.steps(1).model.state_dict())
        clock.sleep(0.5)
    details = job.meter._core.details()
    assert (details.totals.checkpoints, details.last_checkpoint_at) == (0, None)
    assert (details.reading.seconds["checkpoint"], details.reading.seconds["other"]) == (0, 10)


def test_the_state_of_a_rank_with_shorter_steps_loses_nothing(clock, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    began = clock.now
    for rank, inside in ((0, 1), (1, 0.25)):
        monkeypatch.setenv("RANK", str(rank))
        clock.now, model = began, torch.nn.Linear(4, 4)
        optimizer, meter = (
            torch.optim.SGD(model.parameters()),
            Meter(model, run="r", run_dir="run", peak_flops=1e9),
        )
        for step in range(11):
            clock.sleep((1 - inside) * bool(step))
            with meter.step():
                model(torch.ones(4)).sum().backward()
                clock.sleep(inside * bool(step))
                optimizer.step()
        state = meter.state_dict()
        meter.close(failed=True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert Attempt(clock, state, run="r").spent() == {"step": 10}
