"""What Linux says of this process. Each is None on a system that does not say."""

import os
import time
from contextlib import suppress
from pathlib import Path

_START_FIELD = 19  # in /proc/PID/stat, counted from the state, which follows the name


def started_at() -> float | None:
    """In seconds since the epoch. A first worker of torchrun began with its agent, which held the devices too."""
    is_first_worker = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    with suppress(OSError):
        is_agents = is_first_worker and b"torch" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
        ticks = int(_stat(f"/proc/{os.getppid() if is_agents else 'self'}")[_START_FIELD])
        return time.time() - max(
            time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0
        )
    return None


def bytes_written() -> int | None:
    """By all its threads and through any library, to files and pipes."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/io").read_bytes().split()[3])
    return None


def waits_for_disk(native_thread_id: int) -> bool | None:
    with suppress(OSError):
        return _stat(f"/proc/self/task/{native_thread_id}")[0] == b"D"
    return None


def _stat(folder: str) -> list[bytes]:
    return Path(folder, "stat").read_bytes().rpartition(b")")[2].split()
