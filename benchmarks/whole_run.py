"""A GPT's training, metered against unmetered, on the GPU if there is one.

    python -m benchmarks.whole_run [SECONDS]

Short stretches take turns in one process, so that drift in the machine's speed cancels. A second unmetered
stretch is the control: it shows how large a difference noise alone makes. Each model runs for SECONDS, and
the table gives extra time with two standard errors.
"""

import itertools
import math
import random
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from statistics import mean, stdev

import torch

from benchmarks.machine import describe_machine
from mfu_meter import Meter
from mfu_meter.cli.demo.gpt import GPT

# Layers, width, length and rows.
CPU_MODELS = {"small": (2, 64, 32, 4), "the demo's": (4, 192, 128, 8)}
# The larger has 400M parameters, at 16 bytes each with AdamW, and about 6 GB of activations.
GPU_MODELS = {"launch-bound": (8, 128, 64, 4), "compute-bound": (8, 2048, 2048, 4)}
STRETCH_SECONDS = 0.1
COLUMNS = ["GPT", "Step", "Control", "Metered", "Scraped", "Counted steps", "Compute MFU", "Meter's threads"]
SCRAPER = """
import sys, time, urllib.request
without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for line in sys.stdin:
    without_proxy.open(line, timeout=30).read()
"""


def compare(shape, place, seconds):
    """One row of the table, after the model's name."""
    layers, width, length, rows = shape
    with place:
        model = GPT(layers, width, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = tuple(torch.randint(256, (rows, length), device=place) for _ in range(2))

    def stretch(meter, steps, scraped=False):
        began = time.perf_counter()
        if (
            scraped and next(scraped_stretches) * steps * step_seconds % 1 < steps * step_seconds
        ):  # once a second
            print(f"http://127.0.0.1:{meter.port}/metrics", file=scraper.stdin, flush=True)
        for each in meter.batches([batch] * steps) if meter else [batch] * steps:
            with meter.step(each) if meter else nullcontext():
                with torch.autocast(place.type, torch.bfloat16, enabled=place.type != "cpu"):
                    loss = model(*each)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        if place.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - began) / steps

    stretch(None, 5)
    step_seconds, scraped_stretches = stretch(None, 5), itertools.count()
    steps = math.ceil(STRETCH_SECONDS / step_seconds)
    with (
        tempfile.TemporaryDirectory() as folder,
        Meter(model, port=0, run_dir=folder, summary=False, strict=True) as meter,
        # Last, so that it has made its scrapes before the meter stops serving.
        subprocess.Popen([sys.executable, "-c", SCRAPER], stdin=subprocess.PIPE, text=True) as scraper,
    ):
        stretch(meter, 1)  # the first count, and a CPU's peak, are start-up
        ways = {
            "unmetered": (None, False),
            "control": (None, False),
            "metered": (meter, False),
            "scraped": (meter, True),
        }
        began, in_background = time.perf_counter(), time.thread_time() - time.process_time()
        times, order = {name: [] for name in ways}, random.Random(0)
        for _ in range(max(round(seconds / (steps * step_seconds) / len(ways)), 2)):
            for name in order.sample(list(ways), len(ways)):
                times[name].append(stretch(ways[name][0], steps, ways[name][1]))
        in_background += time.process_time() - time.thread_time()
        in_background /= time.perf_counter() - began
    if scraper.returncode:
        raise RuntimeError("a scrape failed")
    plain, snapshot = times.pop("unmetered"), meter.snapshot()
    cells = [f"{1000 * mean(plain):.1f} ms"]
    for taken in times.values():
        extra = [(own - other) / mean(plain) for own, other in zip(taken, plain, strict=True)]
        cells.append(f"{mean(extra):+.2%} ± {2 * stdev(extra) / math.sqrt(len(extra)):.2%}")
    return [
        *cells,
        f"{snapshot.counted_steps} of {snapshot.steps}",
        "unknown" if snapshot.compute_mfu is None else f"{snapshot.compute_mfu:.1%}",
        # The ledger's thread runs through the unmetered stretches too. On a GPU, backward is another thread's.
        f"{in_background:.2%} of a core" if place.type == "cpu" else "not measured",
    ]


def print_row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    place = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    seconds = float(sys.argv[1]) if sys.argv[1:] else 120
    torch.set_num_threads(1)
    print(f"{describe_machine()}\n")
    print_row(COLUMNS)
    print_row(["---"] + ["---:"] * (len(COLUMNS) - 1))
    for name, shape in (CPU_MODELS if place.type == "cpu" else GPU_MODELS).items():
        print_row([name, *compare(shape, place, seconds)])


if __name__ == "__main__":
    main()
