"""Opens a trace's file, plain or gzipped, up to a limit on its size."""

import gzip
import io
import json
import zlib
from pathlib import Path

from mfu_meter.base.quantities import format_si
from mfu_meter.explain.traces.events import BadTrace, Trace, compact, trace_from

# Ten steps of a large model, with stacks, take a few hundred MB. Reading needs about twice that in memory.
MOST_BYTES = 10**9
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def read_trace(path: Path) -> Trace:
    try:
        return trace_from(_parse(_text_of(path)))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadTrace("is a torn or damaged gzip file; copy or export it again") from None
    except OSError as error:
        raise BadTrace(f"cannot be read: {error.strerror}") from None
    except MemoryError:
        raise BadTrace("does not fit in this machine's memory; profile fewer steps") from None


def _text_of(path: Path) -> str:
    _check_size(path.stat().st_size)
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):  # a pipe has no size to check beforehand
            content += chunk
            _check_size(len(content))
    data = _unpacked(content) if content.startswith(_GZIP_MAGIC) else content
    # Kineto writes names as it gets them, and some are not UTF-8.
    return data.decode(json.detect_encoding(bytes(data[:4])), "replace")


def _unpacked(packed: bytearray) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
        size = 0
        while chunk := file.read(_CHUNK_BYTES):  # a first pass keeps nothing, so a refusal takes no memory
            size += len(chunk)
            _check_size(size)
        file.seek(0)
        return file.read(size)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        limit = format_si(MOST_BYTES, "B")
        raise BadTrace(f"is over the limit of {limit} unpacked; profile fewer steps, or without with_stack")


def _parse(text: str) -> object:
    if not text or text.isspace():
        raise BadTrace("is empty")
    if '"traceEvents"' not in text:
        return None  # some other kind of file, which is not worth parsing
    try:
        # The hook keeps a fraction of each event. It also lets other threads run, as json alone would not.
        return json.loads(text, object_hook=compact, strict=False)
    except (ValueError, RecursionError):
        raise BadTrace("is torn, or is not JSON; copy or export it again") from None
