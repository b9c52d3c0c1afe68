"""Which threads are running, and where."""

import gc
import sys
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
