"""The time in which a rank hung, which is `stall` whatever phase was open."""

import math
from collections import deque
from dataclasses import dataclass


@dataclass
class HungTime:
    began: float
    noticed: float
    ended: float = math.inf  # the next mark ends it too


def take_hung_seconds(hangs: deque[HungTime], since: float, until: float) -> float:
    """Of the time between two marks. The hangs that this has ended are removed."""
    seconds = hung_seconds(hangs, since, until)
    while hangs and hangs[0].noticed <= until:
        hangs.popleft()
    return seconds


def hung_seconds(hangs: deque[HungTime], since: float, until: float) -> float:
    noticed = (each for each in tuple(hangs) if each.noticed <= until)
    return sum(max(min(each.ended, until) - max(each.began, since), 0) for each in noticed)
