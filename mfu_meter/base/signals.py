"""Learns which signals the program has handled, with no handler of its own: Python writes each to a wake-up pipe."""

import os
import signal
from contextlib import suppress

# Those by which schedulers and people ask a job to stop. Programs also use all but the first for other things.
_ASKING_TO_STOP = [
    getattr(signal, f"SIG{name}", 0) for name in ("TERM", "INT", "HUP", "USR1", "USR2", "XCPU")
]


class Signals:
    """Only the main thread can set the pipe, and there is one place for it. A program that needs that keeps it."""

    def __init__(self) -> None:
        self.terminations = self.requests = 0  # SIGTERMs so far, and all that may ask to stop
        self._pipe: tuple[int, int] | None = None

    def watch(self) -> None:
        if os.name != "posix":
            return
        if self._pipe is None:
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
        with suppress(ValueError):
            if (before := signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)) not in (
                -1,
                self._pipe[1],
            ):
                signal.set_wakeup_fd(before)

    def read(self) -> None:
        with suppress(BlockingIOError):
            for number in os.read(self._pipe[0], 2**16) if self._pipe else b"":
                self.terminations += number == signal.SIGTERM
                self.requests += number in _ASKING_TO_STOP

    def release(self) -> None:
        """The pipe stays open if Python may still write to it, as it would then write to the next file opened."""
        if self._pipe is None:
            return
        with suppress(ValueError):
            if (before := signal.set_wakeup_fd(-1)) not in (-1, self._pipe[1]):
                signal.set_wakeup_fd(before)  # and its owner may put ours back
                return
            pipe, self._pipe = self._pipe, None
            for end in pipe:
                os.close(end)


signals = Signals()
