import time

import torch

from mfu_meter.timing.clocks import Time
from tests.card.state import SM_HERTZ


class FakeTime:
    def __init__(self):
        self.now = 1000.0
        self.epoch = 1_800_000_000.0

    def sleep(self, seconds):
        self.now += seconds

    def as_time(self):
        return Time(lambda: self.now, lambda: self.epoch + self.now, self.sleep)


class CardTime(FakeTime):
    """The simulated card keeps the time. Only matmuls, copies and `launch` take any of the card's."""

    def __init__(self, card):
        self.card = card
        card.is_driven, card.kernel_seconds = True, 0
        super().__init__()

    @property
    def now(self):
        return self.card.now

    @now.setter
    def now(self, moment):
        self.card.now = moment

    def launch(self, card_seconds, host_seconds=0):
        """Queue this much work on the current stream."""
        torch.cuda._sleep(round(card_seconds * SM_HERTZ))
        self.sleep(host_seconds)


def eventually(check, seconds=60):
    """What `check` returns once that is true. For waiting on another thread or process, never for timing."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(0.05)
    return result
