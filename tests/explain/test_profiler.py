"""A live capture, with torch's real profiler."""

import json
from pathlib import Path

import pytest

from mfu_meter.cli.arguments import read_job
from tests.support.programs import NOTHING, run_python, torchrun

CASES = Path(__file__).with_name("profiler_cases.py")
# glibc then unmaps the profiler's blocks as they are freed, so that a write to one is a crash.
UNMAPPING = {"MALLOC_MMAP_THRESHOLD_": "32768"}


@pytest.mark.slow
def test_each_case_in_a_process_of_its_own():
    """One test, so that torch is imported once. `python profiler_cases.py NAME` runs a single case."""
    statuses = json.loads(run_python(CASES, env=UNMAPPING, imported=NOTHING).stdout.splitlines()[-1])
    assert len(statuses) > 20
    failures = [
        f"{name}: exit status {status}\n{Path(name, 'stderr').read_text()}"
        for name, status in statuses.items()
        if status
    ]
    assert not failures, "\n".join(failures)
    assert list(Path().glob("*/tmp/mfu_meter*")) == []


# Rank 1 is late for each step, and a loss is still on its way to it whenever a step begins on rank 0.
DDP_SCRIPT = """
import time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    loss = model(torch.ones(8, 64)).sum()
    loss.backward()
    optimizer.step()
    time.sleep(0.05 * dist.get_rank())
    logged = dist.all_reduce(loss.detach(), async_op=True)
logged.wait()
"""


@pytest.mark.slow
def test_an_unedited_script_gets_a_profile_on_each_of_two_ranks():
    Path("train.py").write_text(DDP_SCRIPT)
    flags = ("--explain", "profile", "--run-dir", "run", "--peak-flops", "1e12")
    result = torchrun("-m", "mfu_meter", "run", *flags, "train.py", env=UNMAPPING)
    waiting, late = (rank.profile for rank in read_job("run").ranks)
    assert (waiting.steps, late.steps) == (3, 3)
    assert late.idle_seconds >= 2 * 0.05 and waiting.exposed_communication_seconds > 0
    assert "mfu_meter:" not in result.stderr and "USDT" not in result.stderr
