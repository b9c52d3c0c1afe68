"""Works out from past scrapes when each scraper will come next.

A request does not say who sent it, and two replicas of Prometheus can look alike. But each comes at a fixed
interval, so the scrapes of n such replicas repeat after every n.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

GRACE_SECONDS = 2  # how late a scrape may come
_JITTER_SECONDS = 0.25  # by how much two intervals of one scraper may differ
_NOISE_SECONDS = 0.01  # and by how much they do on an idle machine
_MOST_MISSED = 1  # a scraper that has missed more scrapes than this is taken to be gone
_MOST_SCRAPES = 64
_MOST_SENDERS = 16


class Sender(NamedTuple):
    """All that a request shows of who sent it."""

    address: str
    user_agent: str
    timeout_seconds: float  # Prometheus refuses a timeout that is longer than its interval


class Scrapers:
    """The times of recent scrapes. One thread at a time may `note` one, and any thread may ask."""

    def __init__(self) -> None:
        self._times: dict[Sender, tuple[float, ...]] = {}  # never changed in place; the latest sender is last

    def note(self, sender: Sender, at: float) -> None:
        others = [item for item in self._times.items() if item[0] != sender][1 - _MOST_SENDERS :]
        own = sorted((*self._times.get(sender, ()), at))[-_MOST_SCRAPES:]
        self._times = {**dict(others), sender: tuple(own)}

    def awaited_until(self, ended_at: float, limit: float) -> float:
        """The time by which all that are due from `ended_at` to `limit` will have come. It is -inf once they have."""
        last = -math.inf
        for sender, times in self._times.items():
            if repeat := _repeat(times, sender.timeout_seconds):
                unserved = (at for at in times[-repeat.scrapes :] if at <= ended_at)
                dues = [_next_due(at, repeat.seconds, ended_at) for at in unserved]
                last = max([last, *(due + GRACE_SECONDS for due in dues if due <= limit)])
            elif earlier := [at for at in times if at <= ended_at]:
                # Its interval is not known, so it gets as long as the slowest that is always waited for.
                last = max(last, earlier[-1] + limit - ended_at)
        return min(last, limit)

    def all_come_within(self, seconds: float) -> bool:
        """Whether each is known to scrape at least this often."""
        repeats = (_repeat(times, sender.timeout_seconds) for sender, times in self._times.items())
        return all(repeat and repeat.seconds <= seconds for repeat in repeats)


class _Repeat(NamedTuple):
    scrapes: int
    seconds: float
    error_seconds: float


def _repeat(times: Sequence[float], timeout_seconds: float) -> _Repeat | None:
    """The fewest scrapes after which the latest ones have repeated, if they have."""
    repeats = {count: _repeat_after(count, times) for count in range(1, len(times) // 2 + 1)}
    for count, repeat in repeats.items():
        # Two replicas that take turns evenly look like one at half the interval. Their timeout may give them
        # away, or else that the whole interval fits much better.
        is_too_short = repeat.seconds <= 0.8 * timeout_seconds
        doubled = repeats.get(2 * count, repeat)
        is_half = repeat.error_seconds > _NOISE_SECONDS + 4 * doubled.error_seconds
        if repeat.error_seconds <= _JITTER_SECONDS and not (is_too_short or is_half):
            return repeat
    return None


def _repeat_after(count: int, times: Sequence[float]) -> _Repeat:
    spans = [later - earlier for earlier, later in zip(times, times[count:], strict=False)]
    spans = spans[-2 * count - 2 :]  # over two rounds, so that a chance match is unlikely
    return _Repeat(count, sum(spans) / len(spans), max(spans) - min(spans))


def _next_due(last: float, interval_seconds: float, now: float) -> float:
    missed = max(math.floor((now - GRACE_SECONDS - last) / interval_seconds), 0)
    return last + (missed + 1) * interval_seconds if missed <= _MOST_MISSED else math.inf
