"""Ranks that meet at the end of each backward pass, written out as marks. Their timelines are the real ones."""

from typing import NamedTuple

from mfu_meter.goodput.totals import Totals
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.step import Step
from mfu_meter.timing.timeline import Timeline

PEAK = 1e15


class Work(NamedTuple):
    """One rank's part of one step, in seconds."""

    forward: float = 0.1
    backward: float = 0.2
    fetch: float = 0
    collecting: float = 0  # garbage, during forward
    flops: float = 1e14


def simulated(steps, *, accumulation=1, meets_in_forward=False, world_size=None):
    """Each step is a list of `Work`, by rank. It gives the ranks' figures, and the time that the steps took."""
    ranks = len(steps[0])
    timelines, clocks = [Timeline(0) for _ in range(ranks)], [0.0] * ranks
    for number, works in enumerate([[Work(0, 0)] * ranks] * accumulation + steps, 1):
        updates = number % accumulation == 0
        fetched = [at + work.fetch for at, work in zip(clocks, works, strict=True)]
        began = [max(fetched)] * ranks if meets_in_forward else fetched
        passed = [at + work.forward + work.collecting for at, work in zip(began, works, strict=True)]
        ended = [at + work.backward for at, work in zip(passed, works, strict=True)]
        ended = [max(ended)] * ranks if updates else ended
        for rank, (timeline, work) in enumerate(zip(timelines, works, strict=True)):
            step = Step(work.flops, peak_flops=PEAK, updated=updates)
            timeline.marks += [
                (clocks[rank], phases.DATA_WAIT, None),
                (fetched[rank], phases.FORWARD, None),
                (passed[rank], phases.BACKWARD, None),
                (ended[rank], phases.OTHER, step),
            ]
            if work.collecting:
                timeline.cycles.collections += [
                    (4 * number + 1, began[rank]),
                    (4 * number + 2, began[rank] + work.collecting),
                ]
        clocks = ended
    return [
        _details(timeline, rank, world_size or ranks, clocks[0]) for rank, timeline in enumerate(timelines)
    ], clocks[0]


def _details(timeline, rank, ranks, now):
    timeline.fold()
    reading = timeline.read(now)
    totals, cycles = Totals.of_process(reading, ranks, None), timeline.cycles.packed(ranks)
    return Details(
        "job", "launch", rank, ranks, f"node-{rank}", reading, totals, cycles=cycles, error_flops=0
    )
