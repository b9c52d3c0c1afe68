"""Keeps counts apart that were taken with other layers frozen, or before a formula was registered."""

from mfu_meter.flops.estimating.samples import CountedSamples
from mfu_meter.flops.formulas import custom
from mfu_meter.flops.models import Models

_MOST_SETS = 4  # a GAN freezes its two halves in turn, which takes two or three


class SampleSets:
    """One set of counted samples for each state of the models. `current` is the one to estimate from."""

    def __init__(self, models: Models) -> None:
        self.current = CountedSamples()
        self._models = models
        self._sets: dict[object, CountedSamples] = {}

    def notice_change(self) -> bool:
        """Whether the models are in a state that is new. For one that was counted before, `current` changes."""
        state = self._state()
        is_new = state not in self._sets
        if is_new:
            if len(self._sets) == _MOST_SETS:
                del self._sets[next(iter(self._sets))]
            self._sets[state] = CountedSamples()
        if self._sets[state].has_flops:  # until its first count, the old set is the best that there is
            self.current = self._sets[state]
        return is_new

    def for_new_count(self) -> CountedSamples:
        self.current = self._sets.setdefault(self._state(), CountedSamples())
        return self.current

    def _state(self) -> object:
        return self._models.trainable(), custom.formulas_version()
