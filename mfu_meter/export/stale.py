"""Says what dead jobs have left in a folder or on a gateway, so that a live one can remove it."""

import math
import re
import time
from contextlib import suppress
from pathlib import Path

from mfu_meter.base.files import file_name
from mfu_meter.snapshot import Details

STALE_SECONDS = 2 * 3600  # longer than the alerts look back
SWEEP_SECONDS = 20 * 60


class Period:
    """Is due when first asked, and then once in each `SWEEP_SECONDS`."""

    def __init__(self) -> None:
        self._next = -math.inf

    def is_due(self) -> bool:
        if is_due := time.monotonic() >= self._next:
            self._next = time.monotonic() + SWEEP_SECONDS
        return is_due


def rank_path(folder: Path, details: Details, suffix: str) -> Path:
    """Named by run and rank, so that a restart replaces the file that a crash left behind."""
    return folder / f"mfu_meter-{file_name(details.run)}-{details.rank}{suffix}"


def remove_stale_files(own: Path) -> None:
    """Those beside `own`, which has just been written and so gives the time by the disk's clock."""
    now = own.stat().st_mtime
    for path in own.parent.iterdir():
        with suppress(OSError):  # another user's, or another job was quicker
            is_ours = re.fullmatch(rf"mfu_meter-.+-\d+\{own.suffix}", path.name)
            if is_ours and now - path.stat().st_mtime > STALE_SECONDS:
                path.unlink()
