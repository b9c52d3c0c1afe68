"""Programs, folds and configs are separate runs, and a requeued job is one. Slurm is played by its variables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mfu_meter import Meter
from mfu_meter.cli.run_folders import runs_under
from mfu_meter.goodput import run as run_module
from mfu_meter.goodput.names import TakenNumbers
from mfu_meter.report.runs import Runs
from tests.support.jobs import Attempt
from tests.support.programs import run_python

BATCH = {"SLURM_JOB_ID": 4711, "SLURM_JOB_NAME": "llama", "SLURM_SUBMIT_DIR": "/home", "SLURM_PROCID": 0}


@pytest.fixture
def start(monkeypatch):
    """A function that makes this process stand for a new one, with this command, in a batch script."""

    def start(command, **variables):
        monkeypatch.setattr(run_module, "taken_numbers", TakenNumbers())
        monkeypatch.setattr(sys, "argv", command.split())
        for name, text in {**BATCH, "SLURM_RESTART_COUNT": 0, **variables}.items():
            monkeypatch.setenv(name, str(text))

    return start


def name():
    with Meter() as meter:
        return meter.snapshot().run


def ledgers():
    """The name, the restarts and whether it finished, of each run on disk."""
    found = [json.loads(path.read_text()) for path in Path().rglob("ledger.json")]
    return sorted((each["run"], each["totals"]["restarts"], each["finished"]) for each in found)


def test_each_program_of_a_batch_script_has_a_name_that_a_requeue_keeps(start):
    commands = [
        "pretrain.py",
        "tune.py --seed 0",
        "tune.py --seed 1",
        "tune.py --lora_rank 1",
        "tune.py resume.txt",
    ]
    first = [start(command) or name() for command in commands]
    again = [start(command, SLURM_RESTART_COUNT=1) or name() for command in commands]
    assert first == again and len(set(first)) == len(commands)
    assert all(each.startswith("llama-4711-") for each in first)


@pytest.mark.parametrize(
    "more",
    ["--resume", "--resume_from_checkpoint out/8", "--auto-resume=1", "+trainer.resume=a", "ckpt_path=a"],
)
def test_where_to_resume_from_is_no_part_of_the_name(start, more):
    assert (start(f"train.py {more} --lr 1") or name()) == (start("train.py --lr 1") or name())


def test_ranks_that_a_loop_starts_with_their_numbers_share_a_name(start):
    names = {start(f"train.py {n} --device=cuda:{n}", RANK=n, WORLD_SIZE=2) or name() for n in range(2)}
    assert len(names) == 1


def test_the_programs_of_a_shell_under_srun_differ(start):
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE) as shell:
        names = {
            start(each, SLURM_STEP_ID=0, SLURM_TASK_PID=shell.pid) or name() for each in ("a.py", "b.py")
        }
    assert len(names) == 2


@pytest.mark.parametrize("run", [None, "given"])
def test_a_program_does_not_continue_the_one_that_crashed_in_its_folder(start, clock, run):
    start("a.py")
    Attempt(clock, run=run).steps(5).crash(3)
    start("b.py")
    second = Attempt(clock, run=run).steps(2)
    second.meter.close()
    assert second.spent() == {"step": 2}
    assert sorted(each[1:] for each in ledgers()) == [(0, False), (0, True)]


def test_a_named_fold_that_failed_stays_in_the_list_of_runs(clock, warnings):
    Attempt(clock, run="fold-0").steps(5).crash()
    Attempt(clock, run="fold-1").steps(2).meter.close()
    runs = Runs(runs_under("run", even_of_a_run=True))
    assert [(job.first.run, job.status) for job in runs.jobs] == [
        ("fold-0", "failed"),
        ("fold-1", "finished"),
    ]
    assert (runs.total.seconds, warnings()) == (5 + 2, [])


def test_a_requeue_finds_its_ledger_though_an_earlier_program_has_run_again(start, clock):
    start("a.py")
    Attempt(clock).steps(3).meter.close()
    start("b.py")
    killed = Attempt(clock).steps(10)
    state = killed.save()
    killed.steps(4).crash(30)
    start("a.py", SLURM_RESTART_COUNT=1)
    again = Attempt(clock).steps(3)
    again.meter.close()
    start("b.py", SLURM_RESTART_COUNT=1)
    resumed = Attempt(clock, state).steps(5)
    resumed.meter.close()
    assert (again.spent(), resumed.spent()) == ({"step": 3}, {"step": 15, "lost": 4, "downtime": 33})
    assert [each for each in ledgers() if each[1] or not each[2]] == [(killed.meter.snapshot().run, 1, True)]


@pytest.mark.parametrize("later", [{"SLURM_RESTART_COUNT": 1}, {"SLURM_JOB_ID": 4712}])
def test_a_later_attempt_may_have_other_flags(start, clock, later):
    start("train.py --init scratch")
    Attempt(clock).steps(5).crash(3)
    start("train.py --init latest", **later)
    assert Attempt(clock).steps(2).spent() == {"step": 2, "lost": 5, "downtime": 3}


def test_a_checkpoint_continues_its_run_under_any_command(start, clock):
    start("train.py --batch 32")
    first = Attempt(clock).steps(10)
    state = first.save()
    first.steps(4).crash(3)
    start("train.py --batch 16")
    assert Attempt(clock, state).spent() == {"step": 10, "lost": 4, "downtime": 3}


def plain_fold(clock, **options):
    attempt = Attempt(clock, **options).steps(2)
    attempt.meter.close()
    return attempt.meter


def lightning_fold(clock):
    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import Lit, batches, trainer

    trainer(callback := MFUCallback(peak_flops=1e9), default_root_dir="out").fit(Lit(), batches(2))
    return callback.meter


def hugging_face_fold(clock):
    from transformers import Trainer, TrainingArguments

    from mfu_meter.huggingface import MFUTrainerCallback

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).sum()}

    settings = TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none", save_strategy="no")
    data, callback = [{"rows": torch.ones(4)}] * 16, MFUTrainerCallback(peak_flops=1e9)
    Trainer(Model(4, 4), settings, train_dataset=data, callbacks=[callback]).train()
    return callback.meter


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fold", [plain_fold, lightning_fold, hugging_face_fold])
@pytest.mark.parametrize("in_one_process", [True, False])
def test_folds_are_numbered(start, clock, fold, in_one_process):
    names = []
    for index in range(3):
        if not (index and in_one_process):
            start("folds.py", SLURM_STEP_ID=0)
        names.append(fold(clock).snapshot().run)
    assert names == ["llama-4711", "llama-4711-2", "llama-4711-3"]
    assert ledgers() == [(each, 0, True) for each in names]


def test_folds_go_on_from_the_one_that_was_resumed(start, clock):
    start("folds.py", SLURM_STEP_ID=0)
    plain_fold(clock, run_dir=None)
    killed = Attempt(clock, run_dir=None).steps(2)
    state = killed.save()
    killed.crash()
    start("folds.py", SLURM_STEP_ID=0, SLURM_RESTART_COUNT=1)
    names = [plain_fold(clock, state=each, run_dir=None).snapshot().run for each in (state, None)]
    assert names == ["llama-4711-2", "llama-4711-3"]


SWEEP = """
import hydra, torch
from contextlib import nullcontext
from mfu_meter import attach

@hydra.main(version_base=None)
def main(config):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with attach(model, optimizer) if config.own else nullcontext():
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        1 / config.rate

main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_own_meter", [True, False])
def test_the_configs_of_a_multirun_of_which_one_fails(has_own_meter):
    pytest.importorskip("hydra")
    Path("sweep.py").write_text(SWEEP)
    command = ("sweep.py", "--multirun", "+rate=1,0,2", f"+own={has_own_meter}", "hydra.job.chdir=true")
    variables = {"MFU_METER_RUN_DIR": str(Path("run").resolve()), "PYTHONPATH": os.pathsep.join(sys.path)}
    if has_own_meter:
        variables |= {name: str(text) for name, text in BATCH.items()}
    run_python(*(() if has_own_meter else ("-m", "mfu_meter", "run")), *command, env=variables, status=1)
    assert len({each[0] for each in ledgers()}) == 3
    assert sorted(each[1:] for each in ledgers()) == [(0, False), (0, True), (0, True)]
