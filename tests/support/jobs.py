"""Attempts of a run on a fake clock, which can be killed without a word."""

import json

from mfu_meter import Meter
from tests.support.lin import LIN, Loop
from tests.support.time import eventually


class Attempt:
    """Its first step takes no time, so that all of `steps` are progress."""

    def __init__(self, clock, state=None, **options):
        self.clock, self.loop = clock, Loop(clock)
        self.meter = Meter(**{"peak_flops": 10 * LIN, "run_dir": "run", **options})
        if state is not None:
            self.meter.load_state_dict(json.loads(json.dumps(state)))
        self.loop.steps(self.meter, 1, 0)

    def steps(self, count):
        self.loop.steps(self.meter, count)
        return self

    def save(self, seconds=0):
        with self.meter.phase("checkpoint"):
            self.clock.sleep(seconds)
            return self.meter.state_dict()

    def crash(self, downtime=0):
        self.meter._core.close(failed=True)
        self.clock.sleep(downtime)

    def spent(self):
        return {
            phase: round(seconds, 6)
            for phase, seconds in self.meter.snapshot().seconds.items()
            if seconds > 1e-7
        }


def ledger_in(folder):
    path = folder / "ledger.json"
    eventually(path.exists)
    return json.loads(path.read_text())


def record(clock, folder, seconds, **options):
    """A run whose steps take these times."""
    run = Attempt(clock, run_dir=folder, **options)
    for each in seconds:
        run.loop.steps(run.meter, 1, each)
    run.meter.close()
