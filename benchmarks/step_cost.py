"""All that each way in adds to a step: hooks, and the wrappers around fetching, backward and the optimizer.

python -m benchmarks.step_cost [lightning] [plain] [huggingface] [--turns 64] [--runs 5]
python -m tests.card -m benchmarks.step_cost lightning --accelerator cuda
"""

import argparse
import builtins
import os
import tempfile
from functools import partial
from operator import sub
from pathlib import Path
from statistics import mean, median, quantiles

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from benchmarks.machine import describe_machine, quieten
from benchmarks.turns import STEPS_IN_A_TURN, take_turns
from mfu_meter import Meter, attach, cli
from mfu_meter.lightning import MFUCallback

SHORT_RUN_TURNS, STRETCH_TURNS = 4, 10
ACCELERATOR = "BENCHMARK_ACCELERATOR"
# A peak and a bandwidth are given, as a card's come from the table. Measuring a CPU's takes a fraction of a second.
SETTINGS = {"PORT": "0", "SUMMARY": "0", "PEAK_FLOPS": "1e11", "MEMORY_BANDWIDTH": "1e10"}


class Model(lightning.LightningModule):
    flops_per_batch = 4 * 8 * 64 * 64

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Regression(torch.nn.Linear):
    def forward(self, rows, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(rows), labels)}


def batches(steps):
    return DataLoader([(torch.randn(8, 64), torch.randn(8, 64))] * steps, None)


def fit(make_callback, turn, steps):
    taking_turns = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *call: turn.step())
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            accelerator=os.environ.get(ACCELERATOR, "cpu"),
            devices=1,
            max_steps=steps,
            callbacks=[make_callback(), taking_turns],
            logger=CSVLogger(folder, flush_logs_every_n_steps=10 * steps),
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(Model(), batches(steps))


def train(make_callback, turn, steps):
    class TakingTurns(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            turn.step()

    with tempfile.TemporaryDirectory() as folder:
        settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trainer = transformers.Trainer(
            Regression(64, 64),
            transformers.TrainingArguments(folder, max_steps=steps, logging_steps=50, **settings),
            train_dataset=[{"rows": torch.randn(64), "labels": torch.randn(64)}] * 8 * steps,
            callbacks=[make_callback(), TakingTurns()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def trainer_callback(name):
    """Imported only when asked for, since that touches CUDA, which a forked loop can then no longer use."""
    from mfu_meter.huggingface import MFUTrainerCallback

    return MFUTrainerCallback() if name == "ours" else transformers.TrainerCallback()


def plain(way, turn, steps, times_fetches=False):
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    if way is Meter:
        with Meter(model) as meter:
            for batch in meter.batches(batches(steps)) if times_fetches else batches(steps):
                with meter.step(batch):
                    step(batch)
                turn.step()
        return
    meter = way and way(model, optimizer)
    for batch in batches(steps):
        step(batch)
        turn.step()
    if meter:
        meter.close()


def under_run(turn, steps):
    builtins.benchmark_loop = partial(plain, None, turn, steps)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text("benchmark_loop()")
        cli.main(["run", str(script)])


# The first loop of each is what the others are held against, and the second is the same again, as a control.
LOOPS = {
    "lightning": {
        "an empty callback": partial(fit, lightning.Callback),
        "control": partial(fit, lightning.Callback),
        "ThroughputMonitor": partial(fit, partial(ThroughputMonitor, lambda batch: len(batch[0]))),
        "MFUCallback": partial(fit, MFUCallback),
    },
    "plain": {
        "a plain loop": partial(plain, None),
        "control": partial(plain, None),
        "Meter.step": partial(plain, Meter),
        "with Meter.batches": partial(plain, Meter, times_fetches=True),
        "attach": partial(plain, attach),
        "mfu-meter run": under_run,
    },
    "huggingface": {
        "an empty callback": partial(train, partial(trainer_callback, "empty")),
        "control": partial(train, partial(trainer_callback, "empty")),
        "MFUTrainerCallback": partial(train, partial(trainer_callback, "ours")),
    },
}


def steady_microseconds(runs, name, base):
    """The quartiles of the mean step in stretches of turns. Each is long enough to hold the meter's bookkeeping."""
    means = []
    for run in runs:
        own, other = (run[each][SHORT_RUN_TURNS:-1] for each in (name, base))
        added = own if name == base else list(map(sub, own, other))
        means += map(mean, zip(*[iter(added)] * STRETCH_TURNS, strict=False))
    return [each / STEPS_IN_A_TURN * 1e6 for each in quantiles(means, n=4)]


def short_run_milliseconds(runs, name, base):
    """The first turns, with opening the meter and its counted steps, and then closing it."""
    totals = [{each: sum(run[each][:SHORT_RUN_TURNS]) + run[each][-1] for each in run} for run in runs]
    return median(each[name] - (each[base] if name != base else 0) for each in totals) * 1e3


def prepare():
    quieten()
    os.environ.update({f"MFU_METER_{name}": value for name, value in SETTINGS.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=list(LOOPS))
    parser.add_argument("--turns", type=int, default=64)
    parser.add_argument("--runs", type=int, default=5, help="processes differ by their memory's layout")
    parser.add_argument("--accelerator", default="cpu", help="of the Lightning loops")
    arguments = parser.parse_args()
    os.environ[ACCELERATOR] = arguments.accelerator
    prepare()
    if "huggingface" in arguments.loops:
        trainer_callback("empty")
    for loops in map(LOOPS.get, arguments.loops):
        runs, base = [take_turns(loops, arguments.turns) for _ in range(arguments.runs)], next(iter(loops))
        for name in loops:
            steady, sign = steady_microseconds(runs, name, base), " " if name == base else "+"
            print(
                f"{name:20}{steady[1]:{sign}7.1f} us a step ({steady[0]:.0f} to {steady[-1]:.0f}), "
                f"{short_run_milliseconds(runs, name, base):{sign}6.0f} ms for a run of "
                f"{SHORT_RUN_TURNS * STEPS_IN_A_TURN} steps",
                flush=True,
            )
    print(describe_machine())  # last, since a process that has used CUDA cannot fork


if __name__ == "__main__":
    main()
