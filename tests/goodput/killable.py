"""Trains until it is killed, and keeps a stopwatch's diary: `WHAT TIME` on each line of stopwatch.txt."""

import os
import sys
import time

import torch

way, steps = sys.argv[1], int(sys.argv[2])
CHECKPOINT_AT, OPTIONS = 20, {"peak_flops": 1e9, "run_dir": "run"}


def note(what):
    with open("stopwatch.txt", "a") as file:
        print(what, time.time(), file=file)


def step():
    note("begin")
    time.sleep(0.1)
    note("end")


def plain():
    from mfu_meter import Meter
    from tests.support.lin import layer, rows

    model, first = layer(), 0
    with Meter(model, **OPTIONS) as meter:
        if os.path.exists("saved.ckpt"):
            meter.load_state_dict(torch.load("saved.ckpt"))
            first = CHECKPOINT_AT
        for index in range(first, steps):
            with meter.step(batch := rows()):
                model(batch).sum().backward()
                step()
            if index + 1 == CHECKPOINT_AT:
                with meter.phase("checkpoint"):
                    torch.save(meter.state_dict(), "saved.ckpt")
                note("saved")
        note("stop")


def lightning():
    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import Lit, batches, trainer

    class Module(Lit):
        def on_train_epoch_end(self):
            if self.global_step == CHECKPOINT_AT:
                self.trainer.save_checkpoint("saved.ckpt")
                note("saved")

        def on_fit_end(self):
            note("stop")

    fitter = trainer(MFUCallback(**OPTIONS), max_steps=steps, max_epochs=-1)
    resume = "saved.ckpt" if os.path.exists("saved.ckpt") else None
    fitter.fit(Module(lambda seconds: step()), batches(CHECKPOINT_AT), ckpt_path=resume)


note("start")  # before its imports, which are start-up too
{"plain": plain, "lightning": lightning}[way]()
