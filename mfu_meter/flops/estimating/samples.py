"""Keeps counted steps by their batch's signature and their fingerprint, and says what an uncounted one cost."""

from collections import deque
from enum import IntEnum
from typing import NamedTuple

from mfu_meter.base.work import Work, blend, mean
from mfu_meter.flops.batches import Signature
from mfu_meter.flops.counting.fingerprint import MOST_NODES
from mfu_meter.flops.estimating.shape_fit import ShapeModel

_MOST_SAMPLES = 256  # each new count refits them all in exact arithmetic, which must stay quick
_COUNTS_FOR_A_CHANGE = 6  # in a row; work that takes two values at random does that once in 64 times
_MANY_FINGERPRINTS = 6  # with equal work, after which one more is taken to have that work too


class Variation(IntEnum):
    """How counts at one signature have differed."""

    NONE = 0
    WITH_FINGERPRINT = 1
    UNSEEN = 2  # even at one fingerprint


class Estimate(NamedTuple):
    work: Work
    exact: bool


class _Sample(NamedTuple):
    signature: Signature
    fingerprint: int
    work: Work


class CountedSamples:
    """The latest counts of one kind of step, with the models in one state. For the training thread."""

    def __init__(self) -> None:
        self.fingerprints: set[int] = set()
        # The fingerprints that counted steps would have had without the counter.
        self.aliases: set[int] = set()
        self.variation = Variation.NONE
        self.has_flops = False
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._models: dict[int | None, ShapeModel] = {}

    @property
    def varies(self) -> bool:
        return self.variation > Variation.NONE

    def knows(self, signature: Signature, fingerprint: int) -> bool:
        """Whether a count at this fingerprint would tell nothing new. Routed experts have many, all with one work."""
        if fingerprint in self.fingerprints or fingerprint in self.aliases:
            return True
        has_many = len(self.fingerprints) >= _MANY_FINGERPRINTS
        return has_many and not self.varies and not self._model(None).is_refuted(signature)

    def add(self, signature: Signature, fingerprint: int, work: Work) -> None:
        alike = [sample for sample in self._samples if sample.signature == signature]
        if differing := [sample.fingerprint for sample in alike if not work.has_flops_of(sample.work)]:
            seen = Variation.UNSEEN if fingerprint in differing else Variation.WITH_FINGERPRINT
            self.variation = max(self.variation, seen)
        if _has_changed_for_good([each.work for each in alike if each.fingerprint == fingerprint], work):
            self._samples = deque(
                (s for s in self._samples if s.work.has_flops_of(work)), maxlen=_MOST_SAMPLES
            )
        self._samples.append(_Sample(signature, fingerprint, work))
        self.fingerprints = {sample.fingerprint for sample in self._samples}
        self.has_flops = any(sample.work.flops for sample in self._samples)
        self._models.clear()

    def wants_count(self, signature: Signature) -> bool:
        if not self._samples:
            return True
        model = self._model(None)
        if model.exact(signature) is not None:
            return False
        return model.may_be_known(signature) or not model.has_close_neighbours(signature)

    def estimate(self, signature: Signature, fingerprint: int) -> Estimate:
        model, is_counted = self._model(None), fingerprint in self.fingerprints
        if self.varies and not is_counted and (between := self._between_fingerprints(signature, fingerprint)):
            return Estimate(between, exact=False)
        if (self.varies or model.is_refuted(signature)) and is_counted:
            own = self._model(fingerprint)
            if self.varies or own.exact(signature) is not None or own.has_close_neighbours(signature):
                model = own
        work = model.exact(signature)
        return Estimate(work or model.estimate(signature), exact=work is not None and not self.varies)

    def _between_fingerprints(self, signature: Signature, fingerprint: int) -> Work | None:
        """Where layers are dropped, work grows in step with the nodes that were made.

        It takes three fingerprints to suggest that, and the line is followed for their own span past each end.
        """
        low, high = min(self.fingerprints), max(self.fingerprints)
        span = high - low
        if len(self.fingerprints) < 3 or not low - span <= fingerprint <= high + span <= MOST_NODES:
            return None
        share = (fingerprint - low) / span
        work = blend(
            [(1 - share, self.estimate(signature, low).work), (share, self.estimate(signature, high).work)]
        )
        return work if work.is_possible else None

    def _model(self, fingerprint: int | None) -> ShapeModel:
        """From the samples with one fingerprint, or from all of them."""
        if fingerprint not in self._models:
            works: dict[Signature, list[Work]] = {}
            for sample in self._samples:
                if fingerprint in (None, sample.fingerprint):
                    works.setdefault(sample.signature, []).append(sample.work)
            self._models[fingerprint] = ShapeModel(
                {signature: mean(each) for signature, each in works.items()}
            )
        return self._models[fingerprint]


def _has_changed_for_good(earlier: list[Work], latest: Work) -> bool:
    """One value, and then several counts in a row of another: old counts would only drag the mean."""
    old, new = earlier[:-_COUNTS_FOR_A_CHANGE], earlier[-_COUNTS_FOR_A_CHANGE:]
    return (
        bool(old)
        and all(work.has_flops_of(latest) for work in new)
        and all(work.has_flops_of(old[0]) and not work.has_flops_of(latest) for work in old)
    )
