"""One rank of a job with rollouts, as marks on a real timeline. Each call says its time, its MFU and its MBU."""

from typing import NamedTuple

from mfu_meter.base.work import Traffic, Work
from mfu_meter.goodput.totals import Totals
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.marks import CallBegan, Generated, Note
from mfu_meter.timing.step import DECODE, PREFILL, TRAIN, Step
from mfu_meter.timing.timeline import Timeline

PEAK, BANDWIDTH = 1e12, 1e11


class Pace(NamedTuple):
    seconds: float
    mfu: float
    mbu: float


FAST = Pace(1, mfu=0.8, mbu=0.1)
DECODING = Pace(0.1, mfu=0.4, mbu=0.6)
TRAINING = Pace(7, mfu=0.8, mbu=0.1)


def record(kind, pace, tokens, *, recomputed=0, **fields):
    compute, transfer = pace.mfu * pace.seconds, pace.mbu * pace.seconds
    floor, flops = max(compute, transfer), compute * PEAK
    traffic = Traffic(transfer * BANDWIDTH, floor, floor - compute, transfer)
    work = Work({"bf16": flops}, recomputed * flops, recomputed * flops)
    return Step(
        flops, work, kind, PEAK, PEAK, tokens=tokens, traffic=traffic, is_step=kind == TRAIN, **fields
    )


class Rank:
    """Start-up is a call that takes no time and does no work, so all that follows is timed. A second costs $1."""

    def __init__(self, *, trains=True, first=PREFILL):
        self.timeline, self.now, self.trains = Timeline(0), 0.0, trains
        empty = Step(
            0,
            kind=first,
            peak_flops=PEAK,
            traffic=Traffic(0, 1e-30),
            is_step=first == TRAIN,
            added_seconds=1,
        )
        self.mark(phases.OTHER, empty)

    def mark(self, phase, note=None, seconds=0):
        self.timeline.marks.append((self.now, phase, note))
        self.now += seconds

    def spend(self, phase, seconds):
        self.mark(phase, None, seconds)
        self.mark(phases.OTHER)

    def call(self, kind, pace, tokens, **fields):
        self.mark(phases.CALL, CallBegan(not self.trains, 1, tokens), pace.seconds)
        self.mark(phases.OTHER, record(kind, pace, tokens, **fields))

    def generate(self, prefill, decode, *, batch=8, prompt=100, calls=10, idle=0, ends=True):
        """`idle` of the decode calls' places are after a sequence's end."""
        self.mark(phases.CALL, CallBegan(not self.trains, batch, batch * prompt), prefill.seconds)
        ended = record(PREFILL, prefill, batch * prompt)
        for _ in range(calls):
            self.mark(phases.CALL, ended, decode.seconds)
            ended = record(DECODE, decode, batch)
        if ends:
            self.mark(phases.OTHER, ended)
            self.mark(phases.OTHER, Generated(DECODE, batch * (calls + 1) - idle, idle))

    def wait(self, seconds):
        """It ends the rollout."""
        self.mark(phases.WAIT, None, seconds)
        self.mark(phases.OTHER, Note.ROLLOUT_ENDED)

    def step(self, pace=FAST, *, update=0, tokens=1000, **fields):
        """Of its time, `update` is the optimizer's, and the rest is half forward and half backward."""
        self.mark(phases.FORWARD, None, (pace.seconds - update) / 2)
        self.mark(phases.BACKWARD, None, (pace.seconds - update) / 2)
        self.mark(phases.AFTER_BACKWARD, None, update)
        self.mark(phases.AFTER_UPDATE)
        self.mark(phases.OTHER, record(TRAIN, pace, tokens, updated=True, **fields))

    def details(self, rank=0, world_size=1, **fields):
        self.timeline.fold()
        reading = self.timeline.read(self.now)
        totals = Totals.of_process(reading, world_size, 3600 / world_size)
        known = {
            "device": "Card",
            "precision": "bf16",
            "memory_bandwidth": BANDWIDTH,
            "closed": True,
            "finished": True,
        }
        return Details("job", "a", rank, world_size, f"host{rank}", reading, totals, **(known | fields))


def rl(
    *,
    prefill=FAST,
    decode=DECODING,
    wait=1,
    step=TRAINING,
    update=0,
    recomputed=0,
    **generation,
):
    """Ten rounds. By default each takes 10 s: 1 of prefill, 1 of decode, 1 of waiting and 7 of training."""
    rank = Rank()
    for _ in range(10):
        rank.generate(prefill, decode, **generation)
        rank.wait(wait)
        rank.step(step, update=update, recomputed=recomputed)
    return rank


def inference(decode, *, between=0, **generation):
    """Ten generations, each with 1 s of prefill."""
    rank = Rank(trains=False)
    for _ in range(10):
        rank.spend(phases.OTHER, between)
        rank.generate(FAST, decode, **generation)
    return rank


def served(wait):
    """Ten rounds of waiting for a server, each with 1 s of training."""
    rank = Rank(first=TRAIN)
    for _ in range(10):
        rank.wait(wait)
        rank.step()
    return rank
