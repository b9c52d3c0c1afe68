"""Time in our batch hooks against Lightning's ThroughputMonitor, side by side in one real `fit`.

python -m benchmarks.hooks
"""

import logging
import tempfile
import time
import warnings
from functools import partial
from statistics import mean, median

import lightning
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger

from benchmarks.machine import describe_machine
from mfu_meter import Meter
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.lightning import MFUCallback
from mfu_meter.torch_glue.patches import patch

STEPS, WARM_UP, ROUNDS = 10_000, 100, 3


class Model(lightning.LightningModule):
    flops_per_batch = 4 * 8 * 64 * 64

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Bare(lightning.Callback):
    """The least that any step timer does."""

    seconds = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seconds += time.perf_counter() - self.began


class Stepping(lightning.Callback):
    """`Meter.step`, entered and left from the same two hooks."""

    def on_train_start(self, trainer, module):
        self.meter = Meter(module, port=0, summary=False)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.step = self.meter.step(batch)
        self.step.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.step.__exit__(None, None, None)

    def on_train_end(self, trainer, module):
        self.meter.close()


def timing(seconds, function):
    def call(*args):
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return call


def timed(callback):
    """Gives a list that fills with the seconds of each call to the callback's two batch hooks."""
    seconds = []
    for name in ("on_train_batch_start", "on_train_batch_end"):
        setattr(callback, name, timing(seconds, getattr(callback, name)))
    return seconds


class TimedMFUCallback(MFUCallback):
    """Its steps begin and end in a wrapper around Lightning's own, so that is timed in place of a start hook."""

    def setup(self, trainer, module, stage):
        loop, inner = type(trainer.fit_loop.epoch_loop.automatic_optimization), []
        self.timers = Cleanup()
        patch(self.timers, loop, "run", partial(timing, inner))
        super().setup(trainer, module, stage)
        patch(self.timers, loop, "run", partial(timing, outer := []))
        self.in_wrapper = lambda: [whole - step for whole, step in zip(outer, inner, strict=True)]

    def teardown(self, trainer, module, stage):
        super().teardown(trainer, module, stage)
        self.timers.run()


def microseconds_a_step(ours, ours_first):
    """Mean and median, for `ours` and for ThroughputMonitor. The mean holds logging and recounts too."""
    callbacks = [ours, ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0]))]
    seconds = [timed(callback) for callback in callbacks]
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            accelerator="cpu",
            max_steps=STEPS,
            callbacks=callbacks if ours_first else callbacks[::-1],
            logger=CSVLogger(folder, flush_logs_every_n_steps=10 * STEPS),
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(Model(), torch.utils.data.DataLoader([(torch.randn(8, 64), torch.randn(8, 64))] * STEPS, None))
    if isinstance(ours, TimedMFUCallback):
        seconds[0][::2] = ours.in_wrapper()
    steps = [
        [1e6 * (each[2 * step] + each[2 * step + 1]) for step in range(WARM_UP, STEPS)] for each in seconds
    ]
    return [average(each) for average in (mean, median) for each in steps]


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    print(describe_machine())
    makers = {
        "MFUCallback": lambda: TimedMFUCallback(port=0, summary=False),
        "Meter.step": Stepping,
        "bare timer": Bare,
    }
    for name, make in makers.items():
        rounds = [microseconds_a_step(make(), ours_first=bool(index % 2)) for index in range(2 * ROUNDS)]
        figures = [median(column) for column in zip(*rounds, strict=True)]
        for average, (ours, theirs) in (("mean", figures[:2]), ("median", figures[2:])):
            print(
                f"{name:12}{average:7}{ours:5.1f} us, ThroughputMonitor {theirs:5.1f} us: {ours / theirs:.2f}x"
            )


if __name__ == "__main__":
    main()
