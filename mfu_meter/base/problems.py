"""Logs each of a meter's problems once, counts its failures, and lets training go on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# No handler is added, so Python prints warnings to stderr until the program configures logging.
log = logging.getLogger("mfu_meter")

_MOST_WARNINGS = 100  # bounds the log and the set of keys, if a message differs at every step


class Problems:
    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.errors = 0
        self._said: set[str] = set()

    def warn(self, message: str, *, key: str | None = None) -> None:
        """Log `message`, unless a warning with the same key (by default, the same text) went before."""
        key = key or message
        if key not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(key)
            log.warning("mfu_meter: %s", message)

    def count(self, message: str, *, key: str) -> None:
        """A failure of something outside the meter, such as a disk or a gateway. Never raised."""
        self.errors += 1
        self.warn(message, key=key)

    def failed(self, doing: str, error: Exception) -> None:
        """A failure of the meter's own."""
        if self.strict:
            raise error
        log.debug("mfu_meter: failed while %s", doing, exc_info=error)
        self.count(f"failed while {doing} ({describe(error)}). Training goes on.", key=doing)

    def attempt(self, doing: str, action: Callable[..., object], *args: Any) -> None:
        """As `guard`, around one call."""
        try:
            action(*args)
        except Exception as error:
            self.failed(doing, error)

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(doing, error)


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
