"""When a callback was made, which is when its first run's wall time starts."""

import os

from mfu_meter.timing import clocks


class StartTime:
    """Users' pickles of a callback hold this class's name, and the names of its attributes."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._at: float | None = clocks.system_time().wall()

    def backdate(self, at: float) -> None:
        self._at = at

    def pop(self) -> float | None:
        """The time, once. None in a process that a queue has started later, from a pickle."""
        at, self._at = self._at, None
        return at if self.pid in (os.getpid(), os.getppid()) else None
