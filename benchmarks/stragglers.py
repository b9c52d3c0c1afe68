"""What the report promises for each cause that ranks wait for, against what removing that cause saves.

python -m benchmarks.stragglers [--ranks 4]

Real gloo processes train under DDP. Sleeps stand for the device's work, so that ranks need no core each.
"""

import argparse
import gc
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

import mfu_meter
from benchmarks.machine import describe_machine
from mfu_meter.cli.arguments import read_job
from mfu_meter.report.findings import findings_of
from mfu_meter.report.step_times import train_share

STEPS, ROWS, SECONDS_A_ROW = 100, 20, 0.001  # in forward, and twice that in backward
CAUSES = ("none", "a slow device", "uneven batches", "a slow loader", "garbage collection")
OF_RANKS = ("straggler", "uneven_ranks", "garbage_collection", "data_wait")


class Device(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, slowness):
        context.seconds = len(rows) * SECONDS_A_ROW * slowness
        time.sleep(context.seconds)
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * context.seconds)
        return gradient, None


class Model(nn.Module):
    def __init__(self, slowness):
        super().__init__()
        self.first, self.last, self.slowness = nn.Linear(64, 64), nn.Linear(64, 64), slowness

    def forward(self, rows):
        return self.last(Device.apply(self.first(rows), self.slowness))


class Batches(Dataset):
    def __init__(self, sizes, seconds):
        self.sizes, self.seconds = sizes, seconds

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        time.sleep(self.seconds)
        return torch.randn(self.sizes[step], 64)


def train(rank, ranks, cause, is_fixed, folder):
    chance, has = random.Random(0), lambda name: cause == name and not is_fixed
    drawn = [[chance.randint(ROWS // 4, ROWS * 7 // 4) for _ in range(ranks)] for _ in range(STEPS)]
    sizes = [each[rank] if has("uneven batches") else round(sum(each) / ranks) for each in drawn]
    is_last = rank == ranks - 1
    batches = Batches(
        sizes if cause == "uneven batches" else [ROWS] * STEPS, 0.03 * (is_last and has("a slow loader"))
    )
    model = nn.parallel.DistributedDataParallel(Model(1.5 if is_last and has("a slow device") else 1))
    optimizer, own_chance = torch.optim.SGD(model.parameters(), lr=0), random.Random(rank)
    gc.collect()
    gc.unfreeze() if has("garbage collection") else gc.freeze()
    with mfu_meter.attach(model, optimizer, run_dir=folder, port=None, summary=False, peak_flops=1e11):
        for batch in DataLoader(batches, batch_size=None):
            if cause == "garbage collection" and own_chance.random() < 0.2 / ranks:
                gc.collect()  # as Python does once enough objects have survived
            model(batch).sum().backward()
            optimizer.step()
    distributed.barrier()


def work(rank, ranks, home):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{home}/group", rank=rank, world_size=ranks)
    for cause in CAUSES:
        for is_fixed in (False, True):
            train(rank, ranks, cause, is_fixed, Path(home, f"{cause}-{is_fixed}"))


def step_seconds(job):
    return job.sums.timed_seconds / job.sums.timed_steps


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=4)
    ranks = parser.parse_args().ranks
    print(f"{describe_machine()}, {ranks} ranks\n")
    print("| Cause | Finding | Promised | Measured | After the fix |\n|---|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as home:
        torch.multiprocessing.spawn(work, (ranks, home), ranks)
        for cause in CAUSES:
            before, after = (read_job(f"{home}/{cause}-{is_fixed}") for is_fixed in (False, True))
            found, left = (
                [each for each in findings_of(job) if each.kind in OF_RANKS] for job in (before, after)
            )
            # Both are shares of train time, since start-up is much of so short a run.
            promised = sum(each.gain for each in found) / train_share(before)
            kinds, left_kinds = (
                ", ".join(f"`{each.kind}`" for each in some) or "none" for some in (found, left)
            )
            measured = 1 - step_seconds(after) / step_seconds(before)
            print(f"| {cause} | {kinds} | {promised:.0%} | {measured:.0%} | {left_kinds} |")


if __name__ == "__main__":
    main()
