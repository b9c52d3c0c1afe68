"""What `MFUCallback` and Lightning's `ThroughputMonitor` add to a GPT's step, on the GPU if there is one.

    python -m benchmarks.whole_run [SECONDS]

One fit changes its callback every few steps, in random order, so drift in the machine's speed cancels. Each figure is
the median of those pairs, with its 95% interval. The control is a second stretch with no callback. Each model runs
until every interval is within half a percent, or for SECONDS.
"""

import math
import random
import select
import subprocess
import sys
import tempfile
import threading
import time
from itertools import repeat
from statistics import median

import lightning
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from benchmarks.machine import describe_machine, quieten
from benchmarks.turns import leaving_out
from mfu_meter.cli.demo.gpt import GPT
from mfu_meter.lightning import MFUCallback

# Layers, width, length and rows.
CPU_MODELS = {"small": (2, 64, 32, 4), "the demo's": (4, 192, 128, 8)}
# The larger has 400M parameters, at 16 bytes each with AdamW, and about 6 GB of activations.
GPU_MODELS = {"launch-bound": (8, 128, 64, 4), "compute-bound": (8, 2048, 2048, 4)}
UNMETERED, CONTROL, OURS, THEIRS, SCRAPED = WAYS = (
    "Step",
    "Control",
    "`MFUCallback`",
    "`ThroughputMonitor`",
    "A scrape",
)
COLUMNS = ["GPT", *WAYS, "Pairs", "Counting", "Compute MFU"]
WARM_UP_STEPS, STRETCH_SECONDS, FEWEST_PAIRS, PRECISION = 12, 0.015, 6, 0.005
SCRAPER = """
import sys, urllib.request
without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for line in sys.stdin:
    without_proxy.open(line, timeout=30).read()
    print(flush=True)
"""


def median_and_error(values):
    """The error is half the width of the median's 95% interval, which holds for any distribution."""
    ordered = sorted(values)
    outside = max(math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1, 0)
    return median(ordered), (ordered[-1 - outside] - ordered[outside]) / 2


class Moment:
    """When the device gets to what has been launched so far. Taking it does not wait."""

    def __init__(self, place):
        self.host, self.event = time.perf_counter(), None
        if place.type != "cpu":
            self.event = torch.Event(place, enable_timing=True)
            self.event.record()

    def since(self, earlier):
        if self.event is None:
            return self.host - earlier.host
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


class Training(lightning.LightningModule):
    """Between its steps it goes through `turns`, which stops the fit."""

    flops_per_batch = 1  # which ThroughputMonitor asks for

    def __init__(self, model, turns):
        super().__init__()
        self.model, self.turns = model, turns

    def training_step(self, batch):
        return self.model(*batch)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = next(self.turns, True) or False

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


class Comparison:
    def __init__(self, place, seconds, scraper):
        self.place, self.seconds, self.scraper = place, seconds, scraper
        self.ours = MFUCallback(port=0, summary=False, strict=True)
        self.theirs = ThroughputMonitor(lambda batch: len(batch[0]))
        self.times = {way: [] for way in WAYS}  # of a step, in each stretch
        self.scrape_seconds = []
        self.unmetered_seconds = 0.0

    def fit(self, shape, folder):
        layers, width, length, rows = shape
        with self.place:
            model, batch = GPT(layers, width, length), [torch.randint(256, (rows, length))] * 2
        self.trainer = lightning.Trainer(
            accelerator=self.place.type,
            devices=1,
            precision="32-true" if self.place.type == "cpu" else "bf16-mixed",
            max_epochs=1,
            callbacks=[self.ours, self.theirs],
            logger=CSVLogger(folder, flush_logs_every_n_steps=10**9),
            default_root_dir=folder,
            plugins=[LightningEnvironment()],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        with leaving_out(lambda: self.unmetered_seconds):
            self.trainer.fit(Training(model, self.turns()), repeat(batch))

    def turns(self):
        """Each `yield` lets one step run."""
        order = random.Random(0)
        yield from repeat(None, WARM_UP_STEPS)
        began = Moment(self.place)
        yield from repeat(None, 3)
        steps = math.ceil(3 * STRETCH_SECONDS / Moment(self.place).since(began))
        end = time.monotonic() + self.seconds
        while len(self.times[OURS]) < FEWEST_PAIRS or not (time.monotonic() > end or self.is_precise()):
            stretches = {}
            for way in order.sample(WAYS, len(WAYS)):
                stretches[way] = yield from self.stretch(way, steps)
            for way, (first, last, taken) in stretches.items():
                self.times[way].append(last.since(first) / taken)
            self.scrape_seconds.append(
                (self.times[SCRAPED][-1] - self.times[OURS][-1]) * stretches[SCRAPED][2]
            )
        self.use(self.ours, self.theirs)

    def stretch(self, way, steps):
        """Its first and last moments, and the steps between them. A scraped one lasts until the answer has come."""
        callbacks = {OURS: [self.ours], SCRAPED: [self.ours], THEIRS: [self.theirs]}.get(way, [])
        self.use(*callbacks)
        switched = time.perf_counter()
        yield  # a step that takes over the device's queue from the last way
        first = Moment(self.place)
        if way == SCRAPED:
            print(f"http://127.0.0.1:{self.ours.meter.port}/metrics", file=self.scraper.stdin, flush=True)
        yield from repeat(None, steps)
        while way == SCRAPED and not select.select([self.scraper.stdout], [], [], 0)[0]:
            steps += 1
            yield
        last = Moment(self.place)
        if way == SCRAPED and not self.scraper.stdout.readline():
            raise RuntimeError("a scrape failed")
        self.unmetered_seconds += (time.perf_counter() - switched) * (self.ours not in callbacks)
        return first, last, steps

    def use(self, *callbacks):
        self.trainer.callbacks = list(callbacks)
        # A meter with no thread is as a closed one, whose wrappers only pass each call on.
        self.ours.meter._core.loop.thread = threading.get_ident() if self.ours in callbacks else None

    def extra(self, way):
        pairs = zip(self.times[way], self.times[UNMETERED], strict=True)
        return median_and_error(own / other - 1 for own, other in pairs)

    def is_precise(self):
        return all(self.extra(way)[1] <= PRECISION for way in (CONTROL, OURS, THEIRS))

    def cells(self):
        snapshot = self.ours.meter.snapshot()
        scrape = median_and_error(1000 * seconds for seconds in self.scrape_seconds)
        return [
            f"{1000 * median(self.times[UNMETERED]):.1f} ms",
            *("{:+.2%} ± {:.2%}".format(*self.extra(way)) for way in (CONTROL, OURS, THEIRS)),
            "{:+.1f} ± {:.1f} ms".format(*scrape),
            str(len(self.times[OURS])),
            f"{snapshot.meter_seconds:.2f} s in {snapshot.wall_seconds:.0f}",
            "unknown" if snapshot.compute_mfu is None else f"{snapshot.compute_mfu:.1%}",
        ]


def compare(shape, place, seconds):
    """One row of the table, after the model's name."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-c", SCRAPER], **pipes) as scraper,
    ):
        comparison = Comparison(place, seconds, scraper)
        comparison.fit(shape, folder)
    return comparison.cells()


def print_row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    place = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    seconds = float(sys.argv[1]) if sys.argv[1:] else 120
    quieten()
    print(f"{describe_machine()}\n")
    print_row(COLUMNS)
    print_row(["---"] + ["---:"] * (len(COLUMNS) - 1))
    for name, shape in (CPU_MODELS if place.type == "cpu" else GPU_MODELS).items():
        print_row([name, *compare(shape, place, seconds)])


if __name__ == "__main__":
    main()
