"""Prints a line soon after the first steps, and another every ten minutes."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue

from mfu_meter.base.problems import Problems
from mfu_meter.report.job import Job
from mfu_meter.report.summary import status_line
from mfu_meter.snapshot import Details
from mfu_meter.timing.sums import Sums

_PERIOD_SECONDS = 600
_FIRST_LOOK_SECONDS, _LOOK_SECONDS, _STOPPING_SECONDS = 0.25, 5, 0.25
# The first line waits for this many timed steps and seconds of them, or for slow steps of this many seconds.
_FEWEST_STEPS, _FEWEST_SECONDS, _ENOUGH_SECONDS = 3, 0.5, 10


class StatusLines:
    """It has a thread of its own, so that a terminal or a pipe that blocks holds up nothing else."""

    def __init__(
        self,
        recent: Callable[[], Sums],
        details: Callable[[], Details],
        address: Callable[[], str | None],
        now: Callable[[], float],
        problems: Problems,
    ) -> None:
        self._recent, self._details, self._address, self._now = recent, details, address, now
        self._problems = problems
        self._due: float | None = None
        self._stops: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe to use in a signal handler
        self._thread = threading.Thread(target=self._run, name="mfu_meter", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stops.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOPPING_SECONDS)

    def _run(self) -> None:
        with self._problems.guard("printing a status line"):
            while True:
                with suppress(Empty):
                    return self._stops.get(
                        timeout=_FIRST_LOOK_SECONDS if self._due is None else _LOOK_SECONDS
                    )
                if self._has_a_speed() if self._due is None else self._now() >= self._due:
                    self._due = self._now() + _PERIOD_SECONDS
                    _print_above_bars(status_line(Job([self._details()], is_from_rank=True), self._address()))

    def _has_a_speed(self) -> bool:
        sums = self._recent()
        return sums.timed_seconds >= (
            _FEWEST_SECONDS if sums.timed_calls >= _FEWEST_STEPS else _ENOUGH_SECONDS
        )


def _print_above_bars(line: str) -> None:
    """On stderr, since a program's stdout may be its data. Rich moves such lines above its bars by itself."""
    if (stream := sys.stderr) is None:
        return
    # Without a bar, tqdm has no lock yet, and making one can start a process.
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    has_bars = bool(getattr(tqdm, "_instances", None))
    with (
        suppress(OSError, ValueError),
        tqdm.external_write_mode(stream) if tqdm and has_bars else nullcontext(),
    ):
        # A row of spaces wraps only if the cursor is in the middle of another program's line.
        fresh_row = " " * os.get_terminal_size(stream.fileno()).columns + "\r" if stream.isatty() else ""
        stream.write(f"{fresh_row}{line}\n")
        stream.flush()
