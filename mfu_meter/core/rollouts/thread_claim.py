"""Lets one thread at a time record a call, in a job whose threads all serve the same model."""

from threading import get_ident

from mfu_meter.base.threads import frames_by_thread


class ThreadClaim:
    """It never waits. Unlike a lock, it is not lost to a Ctrl-C or to a thread that ends."""

    def __init__(self) -> None:
        self._holder: dict[None, int] = {}  # a dict, since `setdefault` tests and sets in one go

    @property
    def is_mine(self) -> bool:
        return self._holder.get(None) == get_ident()

    def take(self) -> bool:
        """False if another thread holds it."""
        holder = self._holder.setdefault(None, thread := get_ident())
        if holder != thread and holder not in frames_by_thread():
            self._holder.clear()
            holder = self._holder.setdefault(None, thread)
        return holder == thread

    def give_back(self) -> None:
        if self._holder.get(None) == get_ident():
            self._holder.clear()
