"""A job that resumes from its checkpoint, and puts nothing of the meter's in it.

It trains until a file named `enough` appears. Rank 0 writes `WHAT TIME` on each line of diary.txt.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import distributed

import mfu_meter

rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
if ranks > 1:
    meeting = Path(f"group-{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT')}").absolute()
    distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=ranks)
checkpoint, terminations = Path(f"saved{os.environ.get('SLURM_ARRAY_TASK_ID', '')}.pt"), []
if "--graceful" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: terminations.append(1))


def note(what):
    if rank == 0:
        with open("diary.txt", "a") as file:
            print(what, time.time(), file=file)


def save():
    if rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], checkpoint)
        note("saved")


torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.Adam(model.parameters())
if checkpoint.exists():
    for part, state in zip((model, optimizer), torch.load(checkpoint), strict=True):
        part.load_state_dict(state)
mfu_meter.attach(model, optimizer, peak_flops=1e9, price_per_hour=3600)
for step in range(10_000):
    loss = model(torch.randn(8, 64)).square().mean()
    time.sleep(0.2)
    loss.backward()
    optimizer.step()
    note("step")
    if step == 10 or terminations:
        save()
    if terminations or (step > 10 and Path("enough").exists()):
        break
