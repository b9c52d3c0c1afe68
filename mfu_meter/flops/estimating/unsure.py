"""Keeps track of the steps whose count may be wrong although nothing was estimated."""

from collections import Counter
from collections.abc import Callable

from mfu_meter.timing.sums import NEGLIGIBLE_SHARE

_MOST_FINGERPRINTS = 64  # steps with further ones stay unsure for good

_UNCOUNTED = "some steps made other autograd nodes than any counted step, and are taken to cost the same."
_MISSED_PASS = "some passes of a model that seem to belong to steps were not counted."


class UnsureSteps:
    """The training thread writes it, and any thread may ask for the doubts."""

    def __init__(self) -> None:
        self._missed_passes = self._uncounted = 0
        self._by_fingerprint: Counter[int] = Counter()
        self._recompiled_in_step: int | None = None

    def add_missed_pass(self) -> None:
        self._missed_passes += 1

    def add_uncounted(self, fingerprint: int, recompiled_in_step: int | None) -> None:
        """Such a step is unsure only until one with its fingerprint has been counted.

        A recompile changes the fingerprint and nearly never the work. So a step that recompiled raises no doubt
        while it is the latest, which gives the next step the chance to be counted.
        """
        self._recompiled_in_step = recompiled_in_step
        self._uncounted += 1
        if fingerprint in self._by_fingerprint or len(self._by_fingerprint) < _MOST_FINGERPRINTS:
            self._by_fingerprint[fingerprint] += 1

    def clear(self, is_known: Callable[[int], bool]) -> None:
        for fingerprint in list(filter(is_known, self._by_fingerprint)):
            self._uncounted -= self._by_fingerprint.pop(fingerprint)

    def doubts(self, steps: int) -> tuple[str, ...]:
        unsure = {
            _UNCOUNTED: self._uncounted - (self._recompiled_in_step == steps),
            _MISSED_PASS: self._missed_passes,
        }
        return tuple(reason for reason in unsure if unsure[reason] > NEGLIGIBLE_SHARE * steps)
