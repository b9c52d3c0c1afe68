"""Brings a meter's last figures from a spawned worker back to its parent, through a temporary file.

Lightning's `ddp_spawn` trains a copy of the callback in another process, and sends nothing of it back.
"""

import json
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from mfu_meter.base.files import replace_file
from mfu_meter.core.core import Core
from mfu_meter.meter import Meter
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import decode, encode


def new_path(owner: object) -> Path:
    """Whatever is left there is removed with `owner`."""
    path = Path(tempfile.gettempdir(), f"mfu_meter-{secrets.token_hex(12)}.json")
    weakref.finalize(owner, _remove, path, os.getpid())
    return path


def leave(path: Path, core: Core) -> None:
    details = core.details()
    if details.rank == 0:
        replace_file(
            path,
            json.dumps({"details": encode(details).decode(), "state": core.storage.state_dict()}).encode(),
        )


def pick_up(path: Path) -> Meter | None:
    """None if nothing was left."""
    try:
        handed = json.loads(path.read_bytes())
        meter = Meter._of(None, decode(Details, handed["details"]), handed["state"])
    except (OSError, ValueError):
        return None
    _remove(path, os.getpid())
    return meter


def _remove(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(OSError):
            path.unlink()
