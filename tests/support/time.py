import time

from mfu_meter.timing.clocks import Time


class FakeTime:
    def __init__(self):
        self.now = 1000.0
        self.epoch = 1_800_000_000.0

    def sleep(self, seconds):
        self.now += seconds

    def as_time(self):
        return Time(lambda: self.now, lambda: self.epoch + self.now, self.sleep)


def eventually(check, seconds=60):
    """What `check` returns once that is true. For waiting on another thread or process, never for timing."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(0.05)
    return result
