"""Times Python's garbage collections, which stop every thread. It leaves their schedule alone."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count

from mfu_meter.base.cleanup import Cleanup


def time_collections(until: Cleanup, now: Callable[[], float], stamps: deque[tuple[int, float]]) -> None:
    """Each collection adds four numbered stamps: two as it starts, and two as it stops.

    The callback is made of built-ins. In one written in Python, a signal's handler could run as a long collection
    ends, and Python would swallow its KeyboardInterrupt or SystemExit. `max` is there to take the two arguments.
    """
    stamping = map(bool, map(stamps.append, zip(count(), iter(now, None))))
    callback = partial(max, key=partial(next, stamping))
    until.add(lambda: callback in gc.callbacks and gc.callbacks.remove(callback))  # type: ignore[func-returns-value]
    gc.callbacks.append(callback)
