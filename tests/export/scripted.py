"""A rank whose rollouts and steps are written out as marks, so that every figure is known beforehand.

Its timeline and collector are the real ones. The peak is 1e15 FLOP/s.
"""

from contextlib import contextmanager, suppress
from dataclasses import replace

from mfu_meter.base.work import Traffic
from mfu_meter.export.collector import MeterCollector
from mfu_meter.goodput.totals import Totals
from mfu_meter.snapshot import Details
from mfu_meter.timing.marks import CallBegan, Generated, Hold, Note, Purpose, Verdict
from mfu_meter.timing.phases import (
    AFTER_BACKWARD,
    AFTER_CALL,
    BACKWARD,
    CALL,
    CHECKPOINT,
    FORWARD,
    OTHER,
    STEP,
    WAIT,
)
from mfu_meter.timing.step import DECODE, TRAIN, Step
from mfu_meter.timing.timeline import Timeline

PEAK = 1e15


def work(kind, seconds, *, mfu, mbu=0.1, tokens=None, **changes):
    """A step or a call that has this MFU and MBU if it takes `seconds`, and those seconds."""
    traffic = Traffic(1e9, max(mfu, mbu) * seconds, streaming_seconds=mbu * seconds)
    trains = kind == TRAIN
    step = Step(mfu * seconds * PEAK, kind=kind, peak_flops=PEAK, tokens=tokens, traffic=traffic)
    return replace(step, is_step=trains, updated=trains, **changes), seconds


class _Ended(Exception):
    pass


class Scripted:
    """It is scraped every `interval` seconds, and `scrapes` holds each one's samples."""

    def __init__(self, run="a", *, rank=0, ranks=1, interval=60, epoch=0, offset=0.125, price_per_hour=None):
        self.now, self.scrapes = 0.0, []
        self._timeline, self._interval, self._epoch, self._offset = Timeline(0), interval, epoch, offset
        self._details = Details(run, rank=rank, world_size=ranks, memory_bandwidth=1e12)
        self._price, self._end, self._outer = price_per_hour, float("inf"), OTHER
        self._is_held = self._has_counted = False
        self._collector = MeterCollector(self.details, {}, "1.0")

    def details(self):
        self._timeline.fold()
        reading = self._timeline.read(self.now)
        totals = Totals.of_process(reading, self._details.world_size, self._price)
        return replace(self._details, reading=reading, totals=totals, taken_at=self._epoch + self.now)

    def scrape(self):
        return [sample for family in self._collector.collect() for sample in family.samples]

    def repeat(self, action, until):
        """The script is cut off at that second, wherever it is."""
        self._end = until
        with suppress(_Ended):
            while True:
                action(self)
        return self

    def sleep(self, seconds):
        until = self.now + seconds
        while (due := self._offset + len(self.scrapes) * self._interval) <= min(until, self._end):
            self.now = due
            self.scrapes.append(self.scrape())
        if until > self._end:
            raise _Ended
        self.now = until

    def mark(self, phase, note=None):
        self._timeline.marks.append((self.now, phase, note))

    def spend(self, phase, seconds):
        self.mark(phase)
        self.sleep(seconds)
        self.mark(self._outer)

    def save(self):
        self.mark(CHECKPOINT)
        self.mark(OTHER, Note.SAVED)
        self._details = replace(self._details, last_checkpoint_at=self._epoch + self.now)

    def train(self, step, times=1, *, forward=0):
        """With the seconds of `forward`, the step is split into its parts."""
        for _ in range(times):
            if forward:
                self.mark(FORWARD)
                self.sleep(forward)
            self.mark(BACKWARD if forward else STEP)
            self.sleep(step[1] - forward)
            if forward:
                self.mark(AFTER_BACKWARD)
            self._ended(OTHER, step[0])

    def call(self, *passes, generated=0, tokens=None, follows_prompt=False):
        """One outermost call, such as a whole generation. Outside a rollout it stands for a step."""
        is_step = self._outer == OTHER
        self.mark(CALL, CallBegan(is_step and not follows_prompt, 1, tokens, follows_prompt))
        for left, (step, seconds) in zip(reversed(range(len(passes))), passes, strict=True):
            self.sleep(seconds)
            self._ended(CALL if left else AFTER_CALL if is_step else WAIT, step)
        if generated:
            self.mark(AFTER_CALL if is_step else WAIT, Generated(DECODE, generated, 0))

    @contextmanager
    def rollout(self, *, held=False):
        self._outer, self._is_held = WAIT, held
        self.mark(WAIT, Hold(0) if held else None)
        yield
        self._outer = OTHER
        self._ended(OTHER, Note.ROLLOUT_ENDED)
        self._is_held = False

    def release(self):
        """The held rollout has turned out to be work."""
        self.mark(OTHER, Verdict(0, Purpose.ROLLOUT, goes_on=False))

    def _ended(self, phase, note):
        if isinstance(note, Step) and not self._has_counted:
            self._has_counted = True
            note = replace(note, added_seconds=1e-9)  # a meter counts its first
        self.mark(phase, note)
        if not self._is_held:
            self._details = replace(self._details, last_step_at=self._epoch + self.now)
