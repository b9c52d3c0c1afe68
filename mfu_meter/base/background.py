"""Runs slow work on daemon threads, so that a hung disk or network holds up neither training nor exit."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from mfu_meter.base.problems import Problems, describe

Result = TypeVar("Result")

_STOPPING_SECONDS = 0.25


class Worker:
    """Calls `work` at once, then every `period_seconds` or when nudged, and a last time on finishing."""

    def __init__(
        self, doing: str, work: Callable[[], None], period_seconds: float, problems: Problems
    ) -> None:
        self._doing = doing
        self._work = work
        self._period_seconds = period_seconds
        self._problems = problems
        # SimpleQueue.put is reentrant and Event.set is not: a signal handler may nudge during another nudge.
        self._nudges: SimpleQueue[None] = SimpleQueue()
        self._is_finishing = False
        self._thread = threading.Thread(target=self._loop, name="mfu_meter", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        if self._nudges.empty():
            self._nudges.put(None)

    def _loop(self) -> None:
        while True:
            is_last, began = self._is_finishing, time.monotonic()
            try:
                self._work()
            except Exception as error:
                message = f"failed while {self._doing} ({describe(error)}). Training goes on."
                self._problems.count(message, key=self._doing)
            if is_last:
                return
            # Slow work still rests for a quarter of the period, so that it never runs back to back.
            with suppress(Empty):
                self._nudges.get(
                    timeout=max(began + self._period_seconds - time.monotonic(), self._period_seconds / 4)
                )

    def begin_finishing(self) -> None:
        self._is_finishing = True
        self.nudge()

    def stop(self) -> None:
        """For work whose last call does nothing, so that no more than a moment's wait is called for."""
        self.begin_finishing()
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOPPING_SECONDS)

    def wait_until(self, deadline: float, allowed_seconds: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            message = (
                f"gave up on {self._doing} after {allowed_seconds:g} s, so the last figures may be missing."
            )
            self._problems.count(message, key=self._doing)


def finish_all(workers: Sequence[Worker], seconds: float) -> None:
    """They make their last calls side by side, and have `seconds` between them."""
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.begin_finishing()
    for worker in workers:
        worker.wait_until(deadline, seconds)


def within(seconds: float, work: Callable[[], Result]) -> Result | None:
    """What `work` returns, or None if it fails or takes longer."""
    results: list[Result] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception:
            return

    thread = threading.Thread(target=run, name="mfu_meter", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once it has begun to exit
        return None
    thread.join(seconds)
    return results[0] if results else None
