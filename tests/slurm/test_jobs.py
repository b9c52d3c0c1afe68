"""The shipped batch script on a real Slurm. A device costs 1 a second, so the cost is the device-seconds billed."""

import sys
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from tests.slurm.cluster import running
from tests.support.programs import ROOT, free_port
from tests.support.time import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TRAIN = sys.executable, Path(__file__).with_name("train.py")
UNSEEN_SECONDS = 1.5  # of steps, since the ledger was last written


@pytest.fixture(scope="module")
def slurm():
    with running() as cluster:
        yield cluster


def diary(what):
    lines = Path("diary.txt").read_text().splitlines() if Path("diary.txt").exists() else []
    return [float(line.split()[1]) for line in lines if line.startswith(f"{what} ")]


def after_steps(count):
    eventually(lambda: len(diary("step")) >= count, 300)


def finish(slurm):
    Path("enough").touch()
    slurm.wait()


def assert_billed_as_allocated(job, attempts):
    """Slurm counts whole seconds, and a busy machine takes a few to start a task and to end Python."""
    allocated = sum(seconds for _, seconds in attempts)
    slack = len(attempts) * job.first.world_size
    assert allocated - 10 * slack < job.totals.total.cost < allocated + slack


def test_a_requeue_is_a_restart_that_loses_the_steps_since_the_save(slurm):
    job_id = slurm.submit("--job-name=requeued --ntasks=2", *TRAIN)
    after_steps(40)
    slurm("scontrol", "requeue", job_id)
    eventually(lambda: slurm("squeue", "--noheader", "--format=%T") == "PENDING")
    lost = diary("step")[-1] - diary("saved")[0]
    finish(slurm)
    job = read_job("runs/requeued")
    assert (job.first.run, job.status, job.totals.restarts) == (f"requeued-{job_id}", "finished", 1)
    assert (len(job.ranks), job.totals.kept.optimizer_steps) == (2, 11 + 12)
    assert lost - UNSEEN_SECONDS - 1 < job.totals.by_phase["lost"].seconds < lost + 0.3
    assert_billed_as_allocated(job, slurm.attempts("requeued"))
    assert not list(Path("targets").iterdir())


def test_a_job_that_saves_at_sigterm_is_stopped_and_its_requeue_loses_nothing(slurm):
    job_id = slurm.submit("--job-name=graceful", *TRAIN, "--graceful")
    after_steps(20)
    slurm("scontrol", "requeuehold", job_id)
    eventually(lambda: slurm("squeue", "--noheader", "--format=%T") == "PENDING")
    assert read_job("runs/graceful").status == "stopped"
    slurm("scontrol", "release", job_id)
    finish(slurm)
    job = read_job("runs/graceful")
    assert (job.status, job.totals.restarts, job.totals.by_phase["lost"].seconds) == (
        "finished",
        1,
        approx(0),
    )
    assert job.totals.kept.optimizer_steps == len(diary("step"))


def test_a_chain_of_jobs_that_hit_their_time_limit_is_one_run_with_its_whole_cost(slurm):
    flags = "--job-name=chain --time=1 --dependency=singleton"
    first, _, last = (slurm.submit(flags, *TRAIN) for _ in range(3))
    eventually(lambda: slurm("sleep", 1) or slurm("squeue", "--noheader", "--format=%i") == last, 300)
    finish(slurm)
    job, attempts = read_job("runs/chain"), slurm.attempts("chain")
    assert [state for state, _ in attempts] == ["TIMEOUT", "TIMEOUT", "COMPLETED"]
    assert (job.first.run, job.status, job.totals.restarts) == (f"chain-{first}", "finished", 2)
    assert job.totals.kept.optimizer_steps == 11 + 11 + 12
    steps, saves = diary("step"), diary("saved")
    # Of each attempt that was cut off: from its save to its last step, which is twelve before the next save.
    lost = sum(steps[sum(at < after for at in steps) - 12] - saved for saved, after in zip(saves, saves[1:]))  # noqa: B905, RUF007
    assert job.totals.by_phase["lost"].seconds == approx(lost, rel=0.05)
    assert_billed_as_allocated(job, attempts)


def test_a_cancelled_job_has_not_finished_and_is_billed(slurm, monkeypatch):
    job_id = slurm.submit("--job-name=cancelled", *TRAIN)
    after_steps(20)
    slurm("scancel", job_id)
    slurm.wait()
    monkeypatch.setattr("mfu_meter.report.job._SILENT_SECONDS", 0)
    job = read_job("runs/cancelled")
    assert job.status == "silent"
    assert_billed_as_allocated(job, slurm.attempts("cancelled"))


def test_an_arrays_tasks_are_runs_with_the_names_that_squeue_shows(slurm):
    slurm.submit("--job-name=sweep --array=0-1", *TRAIN)
    shown = slurm("squeue", "--noheader", "--array", "--format=%j-%i").split()
    finish(slurm)
    jobs = [read_job(f"runs/sweep-{task}") for task in range(2)]
    assert [(job.first.run, job.status, job.totals.restarts) for job in jobs] == [
        (name, "finished", 0) for name in sorted(shown)
    ]


def test_torchrun_under_srun_is_one_run_from_the_agents_start(slurm):
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    job_id = slurm.submit(
        "--job-name=launched --cpus-per-task=2", *torchrun, ROOT / "examples/torchrun_ddp.py"
    )
    slurm.wait()
    job, ((state, allocated),) = read_job("runs/ddp"), slurm.attempts("launched")
    assert (state, job.first.run, job.status, len(job.ranks)) == (
        "COMPLETED",
        f"launched-{job_id}",
        "finished",
        2,
    )
    assert allocated - 2 * 10 < job.totals.total.device_seconds < allocated + 2
