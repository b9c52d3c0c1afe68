"""Which threads are running, and where."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType


def frames_by_thread() -> dict[int, FrameType]:
    """Before Python 3.12 a garbage collection can begin inside this call, under a lock that it then waits for."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()  # noqa: SLF001
    try:
        try:
            gc.disable()
            return sys._current_frames()  # noqa: SLF001
        finally:
            gc.enable()
    except BaseException:  # a Ctrl-C may have cut the `finally` off
        gc.enable()
        raise


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """This one and its callers, from the innermost outward."""
    while frame is not None:
        yield frame
        frame = frame.f_back
