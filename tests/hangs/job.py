"""Ranks that train under some scheme, of which one goes wrong at its sixth step. A line's comment marks each fault."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader, Dataset

import mfu_meter

scheme, fault, culprit = sys.argv[1], sys.argv[2], int(sys.argv[3])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
patience = timedelta(seconds=float(os.environ.get("PATIENCE", 600)))
distributed.init_process_group("gloo", Path(os.environ["MEETING"]).as_uri(), patience, ranks, rank)
pairs = [distributed.new_group([first, first + 1]) for first in range(0, ranks - 1, 2)]


def is_due(name, step):
    return (fault, step, rank) == (name, 5, culprit)


class Rows(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        if is_due("loader", index):
            threading.Event().wait()  # loader
        if is_due("recovers", index):
            time.sleep(6)  # recovers
        return torch.randn(4, 16)


class FrozenDisk:
    def write(self, data):
        threading.Event().wait()  # save

    def flush(self):
        pass


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
if scheme == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif scheme == "fsdp":
    for part in (*model, model):
        fully_shard(part)
elif scheme == "pipeline":
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

with mfu_meter.attach(model, optimizer, run_dir="run", peak_flops=1e9, memory_bandwidth=1e9):
    for step, batch in enumerate(DataLoader(Rows(), batch_size=None)):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if is_due("stopped", step):
            os.kill(os.getpid(), signal.SIGSTOP)
        if is_due("killed", step):
            if os.fork() == 0:  # which keeps the connections open, as when a host goes down
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL)
        if is_due("gil", step):
            ctypes.PyDLL(None).sleep(600)
        if scheme == "pipeline":
            schedule.step(*[batch] * (rank == 0), **{"target": batch} if rank == ranks - 1 else {})
        else:
            model(batch).sum().backward()
        if scheme == "subgroups":
            if not is_due("skip", step):
                distributed.all_reduce(torch.ones(1), group=pairs[rank // 2])
            distributed.barrier()
        optimizer.step()
        if step in (2, 5) and rank == 0 and fault == "save":
            torch.save(model.state_dict(), FrozenDisk() if step == 5 else "saved.pt")
        if step == 5 and rank == 0 and fault == "first save":
            torch.save(model.state_dict(), FrozenDisk())
        if step == 5 and rank == 0 and fault == "evaluates":
            with torch.no_grad():
                for _ in range(30):
                    model.module.eval()(batch)
                    time.sleep(0.2)
        if fault == "everyone" and step == 5:
            threading.Event().wait()  # everyone
