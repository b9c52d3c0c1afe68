"""Memory over 200,000 steps of ever-changing shape, with the server and the ledger on. For Linux.

python -m benchmarks.memory
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.machine import describe_machine
from mfu_meter import Meter

STEPS = 200_000


def resident_megabytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main():
    torch.set_num_threads(1)
    print(describe_machine())
    model, data, draw = torch.nn.Linear(4, 4), torch.randn(16, 512, 4), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        Meter(model, port=0, run_dir=folder, summary=False) as meter,
    ):
        for step in range(1, STEPS + 1):
            batch = data[: draw.randint(1, 16), : draw.randint(1, 512)]
            with meter.step(batch):
                model(batch).sum().backward()
            if step % 1000 == 0:
                with meter.phase(f"a new name at {step}"):
                    meter.snapshot()
            if step % (STEPS // 5) == 0:
                print(
                    f"{step:9,} steps: {resident_megabytes():.1f} MB, {sys.getallocatedblocks():,} Python objects"
                )


if __name__ == "__main__":
    main()
