"""A sample of a rank's updates, part by part. All ranks keep the same ones, so that a report can compare them."""

import base64
import heapq
from array import array
from collections import deque
from typing import NamedTuple

from mfu_meter.timing.phases import BACKWARD_PART, FORWARD_PART
from mfu_meter.timing.step import Step
from mfu_meter.timing.step_parts import StepParts

_MOST_CYCLES, _FEWEST_CYCLES, _MOST_IN_A_JOB = 256, 32, 2**18
_SPREAD = 0x9E3779B1  # times this, modulo 2**32, the smallest numbers are spread evenly and keep no period


class Cycle(NamedTuple):
    """The steps up to an update, which is when ranks wait for each other. Times are in seconds."""

    step: float  # the last one's number
    seconds: float  # of train time
    before: float  # fetches, and the rest between steps
    fetch: float
    forward: float
    backward: float
    collecting: float  # garbage; it is also in whichever part it fell in
    flops: float


class Cycles:
    def __init__(self) -> None:
        # Of garbage collections. Each lasts from a stamp whose number is 1 modulo 4 to the next.
        self.collections: deque[tuple[int, float]] = deque(maxlen=2**14)
        self._stamp = (0, 0.0)
        self._kept: list[tuple[int, Cycle]] = []  # a heap, with the first to be dropped on top
        self._open: Cycle | None = None
        self._steps, self._next_whole, self._has_updates = 0, 0, False
        self._packed: tuple[int, str] | None = None

    def step_ended(
        self, at: float, step: Step, seconds: float, before: float, fetch: float, parts: StepParts | None
    ) -> None:
        """`parts` is None for one that was not split or not timed, and its cycle is then left out."""
        self._steps += 1
        collecting = 0.0
        while self.collections and self.collections[0][1] <= at:
            (number, began), self._stamp = self._stamp, self.collections.popleft()
            if number % 4 == 1 and self._stamp[0] == number + 1:
                collecting += self._stamp[1] - began
        self._has_updates |= step.updated
        ends = step.updated or not self._has_updates
        if parts is not None and self._steps == self._next_whole:
            own = (seconds + before, before, fetch, *map(parts.seconds.get, (FORWARD_PART, BACKWARD_PART)))
            figures = zip((*own, collecting, step.flops or 0), (self._open or _NONE)[1:], strict=True)
            self._open = Cycle(self._steps, *(mine + earlier for mine, earlier in figures))  # type: ignore[operator]
            self._next_whole += 1
            if ends:
                self._keep(self._open)
        if ends:
            self._open, self._next_whole = None, self._steps + 1

    def packed(self, ranks: int) -> str:
        """As text. A large job keeps fewer on each rank."""
        if (packed := self._packed) is None or packed[0] != ranks:
            count = min(max(_MOST_IN_A_JOB // ranks, _FEWEST_CYCLES), _MOST_CYCLES)
            figures = array(
                "f", [each for _, cycle in heapq.nlargest(count, list(self._kept)) for each in cycle]
            )
            packed = self._packed = ranks, base64.b64encode(figures).decode()
        return packed[1]

    def _keep(self, cycle: Cycle) -> None:
        entry = -(self._steps * _SPREAD % 2**32), cycle._replace(step=cycle.step % 2**24)  # exact in 32 bits
        if len(self._kept) < _MOST_CYCLES:
            heapq.heappush(self._kept, entry)
        elif heapq.heappushpop(self._kept, entry) is entry:
            return
        self._packed = None


_NONE = Cycle(*[0.0] * len(Cycle._fields))


def unpacked(text: str) -> dict[float, Cycle]:
    """By step. What is damaged gives none."""
    try:
        figures = array("f", base64.b64decode(text))
    except ValueError:
        return {}
    cycles = map(Cycle._make, zip(*[iter(figures)] * len(Cycle._fields), strict=False))
    return {each.step: each for each in cycles if min(each) >= 0 and sum(each) < 1e38}
