"""Two real gloo processes, and the variables of launchers that cannot run here."""

import json
import os
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter import Meter
from mfu_meter.cli.arguments import read_job
from mfu_meter.report.findings import findings_of
from tests.support.lin import LIN
from tests.support.programs import TRAINERS, can_bind, free_port, run_python, torchrun

SCRIPT = Path(__file__).with_name("ranks_script.py")


def both(way):
    return [json.loads(Path(f"{way}-{rank}.json").read_text()) for rank in (0, 1)]


def each(way, field):
    return [snapshot[field] for snapshot in both(way)]


@pytest.mark.slow
def test_under_torchrun():
    """One launch serves all of these, since starting it takes longer than they do."""
    torchrun(SCRIPT)
    ways = ["early", "ddp", "uneven", "fsdp", "tensor", "attach", "resumed"]
    names = [set(each(way, "run")) for way in ways]
    assert [len(name) for name in names] == [1] * len(ways) and len(set.union(*names)) == len(ways)

    for way in ("early", "ddp", "fsdp", "attach"):
        assert (each(way, "model_flops"), each(way, "samples")) == ([6 * LIN] * 2, [48] * 2), way
    assert each("attach", "optimizer_steps") == [3, 3]
    # Rank 1 counts its new shapes while rank 0 does not.
    assert each("uneven", "model_flops") == [6 * LIN, 9 * LIN]
    assert (each("tensor", "model_flops"), each("tensor", "samples")) == ([6 * 98_304] * 2, [24] * 2)
    assert both("collectives") == [0, 0]

    healthy, slowed = each("straggler", "seconds")
    assert slowed["data_wait"] >= 24 * 0.1 > 4 * healthy["data_wait"]
    job = read_job("straggler")
    assert job.totals.goodput == approx(min(each("straggler", "goodput")))
    assert job.sums.model_flops == 2 * 25 * LIN
    assert [finding.title for finding in findings_of(job)] == [
        f"Rank 1 on {os.uname().nodename} holds the others up"
    ]

    first, second = each("resumed", "seconds")
    assert each("resumed", "restarts") == [1, 1]
    assert first["lost"] == second["lost"] >= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_under_lightning(strategy):
    done = run_python(SCRIPT, strategy, env={"MFU_METER_SUMMARY": "1"}, imported=TRAINERS)
    job = read_job("run")
    assert [(rank.rank, rank.reading.sums.steps, rank.finished) for rank in job.ranks] == [
        (0, 6, True),
        (1, 6, True),
    ]
    assert (job.sums.model_flops, job.sums.samples) == (12 * LIN, 96)
    # With `ddp_spawn` this is the parent, which never trained.
    parent = json.loads(Path("lightning-0.json").read_text())
    assert {rank.run for rank in job.ranks} == {parent["run"]} and parent["model_flops"] == 6 * LIN
    assert done.stdout.count("mfu_meter: ") == 1


def rank_info(monkeypatch, **variables):
    with monkeypatch.context() as patch:
        for name, text in variables.items():
            patch.setenv(name, str(text))
        with Meter() as meter:
            found = meter._core._run.rank_info
            return found.rank, found.local_rank, found.world_size, meter.snapshot().run


def test_rank_and_name_come_from_slurm(monkeypatch):
    job = {"SLURM_JOB_ID": 4711, "SLURM_JOB_NAME": "llama", "SLURM_NTASKS": 16, "SLURM_STEP_ID": 0}
    assert rank_info(monkeypatch, **job, SLURM_PROCID=0, SLURM_LOCALID=0) == (0, 0, 16, "llama-4711")
    assert rank_info(monkeypatch, **job, SLURM_PROCID=11, SLURM_LOCALID=3) == (11, 3, 16, "llama-4711")


def test_torchrun_inside_slurm_has_the_last_word_on_ranks(monkeypatch):
    job = {
        "SLURM_JOB_ID": 4711,
        "SLURM_JOB_NAME": "llama",
        "SLURM_NTASKS": 2,
        "SLURM_PROCID": 1,
        "SLURM_LOCALID": 0,
    }
    assert rank_info(monkeypatch, **job, RANK=13, LOCAL_RANK=5, WORLD_SIZE=16) == (13, 5, 16, "llama-4711")


def test_a_batch_scripts_own_process_is_alone(monkeypatch):
    job = {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_SUBMIT_DIR": "/home"}
    assert rank_info(monkeypatch, **job)[:3] == (0, 0, 1)


def test_two_jobs_get_two_names(monkeypatch):
    assert rank_info(monkeypatch)[3] != rank_info(monkeypatch)[3]


POD = {"RANK": 3, "WORLD_SIZE": 4, "MASTER_ADDR": "job-master-0"}
BATCH = {"SLURM_JOB_ID": 1, "SLURM_SUBMIT_DIR": "/home", "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = {**BATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 2}
PORT_OFFSETS = {
    "a pod": (POD, 0),
    "a pod that reaches rank 0 by a sidecar": (
        {**POD, "MASTER_ADDR": "localhost", "KUBERNETES_SERVICE_HOST": "api"},
        0,
    ),
    "a pod under torchrun": ({**POD, "LOCAL_RANK": 1}, 1),
    "by hand on one host": ({**POD, "MASTER_ADDR": "127.0.0.1"}, 3),
    "by hand under sbatch": ({**POD, **BATCH}, 3),
    "srun": ({**POD, **SRUN, "SLURM_PROCID": 3, "SLURM_LOCALID": 1}, 1),
    "mpirun": (
        {f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1}.items()},
        1,
    ),
}


@pytest.mark.parametrize("case", PORT_OFFSETS)
def test_the_port_of_a_rank(monkeypatch, case):
    variables, offset = PORT_OFFSETS[case]
    for name, text in variables.items():
        monkeypatch.setenv(name, str(text))
    with Meter(port=(port := free_port()) - offset) as meter:
        assert meter.port == port


def test_ranks_that_turn_out_to_share_a_host_take_the_next_ports(monkeypatch, warnings):
    base = next(port for port in iter(free_port, None) if can_bind(port + 1))
    for name, text in POD.items():
        monkeypatch.setenv(name, str(text))
    with Meter(port=base) as one:
        monkeypatch.setenv("RANK", "2")
        with Meter(port=base) as other:
            assert (one.port, other.port, warnings()) == (base, base + 1, [])
