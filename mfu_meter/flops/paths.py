"""A step's path: a number that costs nothing to read, and differs when a layer is dropped or a penalty added.

It is the number of autograd nodes that the step made, plus a mark for each compiled graph that it ran.
"""

import itertools
import random
import threading
from collections import defaultdict
from dataclasses import dataclass

from mfu_meter.internals import next_node_number

MOST_NODES = 2**20  # a larger path holds a mark
_MOST_STRANGERS = 64
_EVIDENCE = 3


@dataclass(slots=True)
class Detours:
    """What is added to autograd's own number, which is kept for each thread too."""

    nodes: int = 0
    compiling_since: int | None = None
    last_compile: int = -1  # where it ended, with `nodes` added


# By thread. A steady step reads its own through a reference, which is quicker than a `threading.local`.
_detours: defaultdict[int, Detours] = defaultdict(Detours)
_marks = itertools.count()


def detours_here() -> Detours:
    return _detours[threading.get_ident()]


def new_mark(of: str | None = None) -> int:
    """The same for the same text, and otherwise unlike any other."""
    return random.Random(next(_marks) if of is None else of).randrange(MOST_NODES, 2**28)


def note_compile(has_begun: bool) -> None:
    """Tracing makes nodes too, and they are no part of the path."""
    detours = detours_here()
    if not has_begun and detours.compiling_since is not None:
        detours.nodes -= next_node_number() - detours.compiling_since
        detours.last_compile = next_node_number() + detours.nodes
    detours.compiling_since = next_node_number() if has_begun else None


@dataclass(frozen=True)
class Sighting:
    """Of a path that uncounted steps have taken, and no counted one."""

    step: int
    counted_steps: int
    times: int = 1
    gap: int = 1  # in steps, since the sighting before
    streak: int = 1  # uncounted steps in a row that took it
    counts_in_streak: int = 0

    @property
    def hides_from_counting(self) -> bool:
        """A few of torch's ops make other nodes under a dispatch mode, for the same work."""
        return min(self.streak, self.counts_in_streak) >= _EVIDENCE

    @property
    def is_recurring(self) -> bool:
        return self.times >= _EVIDENCE


class Strangers:
    def __init__(self) -> None:
        self._last: dict[int, Sighting] = {}

    def see(self, path: int, step: int, counted_steps: int) -> Sighting:
        last, now = self._last.pop(path, None), Sighting(step, counted_steps)
        if last is not None:
            gap, counts = step - last.step, counted_steps - last.counted_steps
            streak = (last.streak + 1, last.counts_in_streak + counts) if gap == counts + 1 else (1, 0)
            now = Sighting(step, counted_steps, last.times + 1, gap, *streak)
        elif len(self._last) == _MOST_STRANGERS:
            del self._last[next(iter(self._last))]
        self._last[path] = now
        return now
