"""Counted over true FLOPs per training step, for this meter, fvcore's tracer and torch's counter.

    python -m benchmarks.accuracy

The truth is each model's closed form in tests/support/zoo.py. fvcore counts forward multiply-adds, so its
figure is multiplied by 6, as is the custom. Torch's counter watches the whole step, as the meter does.
"""

import logging
import sys
import warnings

import torch
from torch.utils.flop_counter import FlopCounterMode

from mfu_meter import Meter
from mfu_meter.flops.batches import tensors_in
from tests.support import zoo

RIGHT_WITHIN = 0.002


def by_meter(job):
    with Meter(job.model, port=None, summary=False, peak_flops=1e12, strict=True) as meter:
        with meter.step(job.batch):
            job.train()
        return meter.snapshot().model_flops


class TensorsOnly(torch.nn.Module):
    """The tracer takes no keywords, and gives back only tensors."""

    def __init__(self, job):
        super().__init__()
        self.model, self.arguments = job.model, job.arguments

    def forward(self, *tensors):
        args, kwargs = self.arguments
        return tuple(tensors_in(self.model(*args, **kwargs)))


def by_fvcore(job):
    from fvcore.nn import FlopCountAnalysis

    return 6 * FlopCountAnalysis(TensorsOnly(job), tuple(tensors_in(job.batch))).total()


def by_torch(job):
    with FlopCounterMode(display=False) as counter:
        job.train()
    return counter.get_total_flops()


COUNTERS = {"mfu_meter": by_meter, "fvcore": by_fvcore, "torch": by_torch}


def ratio(count, name):
    """None where the counter raises."""
    job = zoo.build(name)
    try:
        return count(job) / job.flops
    except Exception:
        if count is by_meter:
            raise
        return None


def main(names):
    warnings.simplefilter("ignore")
    logging.getLogger("fvcore").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}\n\n| Model | {' | '.join(COUNTERS)} |\n|---|{'---:|' * len(COUNTERS)}")
    rows = []
    for name in names:
        try:
            rows.append([ratio(count, name) for count in COUNTERS.values()])
        except (zoo.Unavailable, ImportError) as missing:
            print(f"{name} is left out: it needs {missing}", file=sys.stderr)
            continue
        cells = ("raises" if each is None else f"{each:.3f}" for each in rows[-1])
        print(f"| {name} | {' | '.join(cells)} |")
    right = (
        sum(each is not None and abs(each - 1) <= RIGHT_WITHIN for each in column)
        for column in zip(*rows, strict=True)
    )
    print(f"| **within {RIGHT_WITHIN:.1%}, of {len(rows)}** | {' | '.join(map(str, right))} |")


if __name__ == "__main__":
    main(sys.argv[1:] or zoo.JOBS)
