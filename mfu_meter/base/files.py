"""Files that a reader never sees half written, under names that any text can safely become."""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

# The bytes of the meter's own files, so that they are not taken for a checkpoint.
own_bytes = SimpleNamespace(begun=0, done=0)


def replace_file(path: Path, data: bytes, *, durable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers look for *.json or *.prom, so they skip the draft. The random part keeps writers apart.
    draft = path.with_name(f".{secrets.token_hex(6)}.draft")
    size = len(data)
    own_bytes.begun += size
    try:
        with draft.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    finally:
        own_bytes.done += size


def file_name(text: str) -> str:
    """One path component. Texts that differ get names that differ."""
    # Cut to 60, so that with prefixes and suffixes a name stays well under the usual limit of 255 bytes.
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("._-")[:60]
    return safe if safe == text else f"{safe or 'run'}-{digest(text, 8)}"


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]
