"""The time and memory of `mfu-meter report` on a large job that hangs, and the length of its text.

python -m benchmarks.many_ranks

The ranks are simulated: 64 run 300 steps as marks on real timelines, and the others' files are copies of theirs.
"""

import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.machine import describe_machine
from mfu_meter.base.hangs import RANKS, Collective, Stillness
from mfu_meter.run_dir.folder import Folder
from tests.support.ranks import Work, simulated

SIZES, CULPRIT = (1024, 10_240), 700
STACK = tuple(f"/site-packages/torch/nn/modules/module.py:{1700 + line} in _call_impl" for line in range(30))
# It reads its own peak of memory, since the one that a parent is told of starts at the parent's.
REPORT = """
import sys, time
from mfu_meter.cli import main
main(["report", sys.argv[1]])
print(time.process_time(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr)
"""


def write_job(folder, size):
    chance, now = random.Random(0), time.time()
    steps = [[Work(chance.uniform(0.05, 0.15)) for _ in range(64)] for _ in range(300)]
    patterns = simulated(steps, world_size=size)[0]
    awaited = Collective("0", 1204, "all-reduce")
    waiting = Stillness(
        now - 240, 240, "step", 301, STACK, "train.py:40 in main", RANKS, {"0": 1204}, awaited
    )
    stuck = Stillness(now - 240, 240, "data_wait", 300, STACK[:5], "data.py:12 in read", None, {"0": 1203})
    for rank in range(size):
        still = replace(stuck if rank == CULPRIT else waiting, is_overdue=True, is_hang=True)
        details = replace(patterns[rank % 64], rank=rank, taken_at=now, stillnesses=(still,))
        Folder(Path(folder)).write_rank(details)


def main():
    print(f"{describe_machine()}\n\n| Ranks | CPU time | Memory | Lines |\n|--:|--:|--:|--:|")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_job(folder, size)
            done = subprocess.run(
                [sys.executable, "-c", REPORT, folder], capture_output=True, text=True, check=True
            )
        text, (seconds, kilobytes) = done.stdout, map(float, done.stderr.split())
        assert f"Rank {CULPRIT} has not joined all-reduce 1,204" in text, text
        print(f"| {size:,} | {seconds:.1f} s | {kilobytes / 1024:.0f} MB | {len(text.splitlines())} |")
    print(text)


if __name__ == "__main__":
    main()
