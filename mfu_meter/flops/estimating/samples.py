"""Remembers counted steps by their batch's signature and their path, and says what an uncounted one cost."""

from collections import deque
from typing import NamedTuple

from mfu_meter.base.work import Work, blend, mean
from mfu_meter.flops.batches import Signature
from mfu_meter.flops.counting.fingerprint import MOST_NODES
from mfu_meter.flops.estimating.shape_fit import ShapeModel

_MOST_SAMPLES = 256
_SETTLED_AFTER = 6
_MANY_PATHS = 6


class _Sample(NamedTuple):
    signature: Signature
    path: int
    work: Work


class CountedSamples:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._models: dict[int | None, ShapeModel] = {}
        self.paths: set[int] = set()
        self.aliases: set[int] = set()  # the paths that counted steps would have taken unwatched
        self.varies = False  # two counts at one signature have differed
        self.varies_unseen = False  # ... and on one path

    def __bool__(self) -> bool:
        return any(sample.work.flops for sample in self._samples)

    def knows(self, signature: Signature, path: int) -> bool:
        """Where many paths have not changed the work, as with routed experts, one more tells nothing."""
        if path in self.paths or path in self.aliases:
            return True
        return (
            not self.varies and len(self.paths) >= _MANY_PATHS and not self._model(None).is_refuted(signature)
        )

    def add(self, signature: Signature, path: int, work: Work) -> None:
        alike = [sample for sample in self._samples if sample.signature == signature]
        unlike = [sample.path for sample in alike if not work.has_flops_of(sample.work)]
        self.varies |= bool(unlike)
        self.varies_unseen |= path in unlike
        if _has_changed_for_good([sample.work for sample in alike if sample.path == path], work):
            self._samples = deque(
                (s for s in self._samples if s.work.has_flops_of(work)), maxlen=_MOST_SAMPLES
            )
        self._samples.append(_Sample(signature, path, work))
        self.paths = {sample.path for sample in self._samples}
        self._models.clear()

    def wants_count(self, signature: Signature) -> bool:
        if not self._samples:
            return True
        model = self._model(None)
        if model.exact(signature) is not None:
            return False
        return model.may_be_known(signature) or not model.has_close_neighbours(signature)

    def recall(self, signature: Signature, path: int) -> tuple[Work, bool]:
        """The step's work, and whether that is exact."""
        model = self._model(None)
        if self.varies and path not in self.paths and (between := self._between_paths(signature, path)):
            return between, False
        if (self.varies or model.is_refuted(signature)) and path in self.paths:
            on_path = self._model(path)
            if self.varies or on_path.exact(signature) is not None or on_path.has_close_neighbours(signature):
                model = on_path
        work = model.exact(signature)
        return (model.estimate(signature), False) if work is None else (work, not self.varies)

    def _between_paths(self, signature: Signature, path: int) -> Work | None:
        """Where layers are dropped, work grows in step with the nodes that were made."""
        low, high = min(self.paths), max(self.paths)
        if len(self.paths) < 3 or not low - (high - low) <= path <= high + (high - low) <= MOST_NODES:
            return None
        share = (path - low) / (high - low)
        work = blend([(1 - share, self.recall(signature, low)[0]), (share, self.recall(signature, high)[0])])
        return work if work.is_possible else None

    def _model(self, path: int | None) -> ShapeModel:
        """From the samples on one path, or from all of them."""
        if path not in self._models:
            works: dict[Signature, list[Work]] = {}
            for sample in self._samples:
                if path in (None, sample.path):
                    works.setdefault(sample.signature, []).append(sample.work)
            self._models[path] = ShapeModel({signature: mean(each) for signature, each in works.items()})
        return self._models[path]


def _has_changed_for_good(earlier: list[Work], latest: Work) -> bool:
    """One value, and then several counts in a row of another: old counts would only drag the mean."""
    old, new = earlier[:-_SETTLED_AFTER], earlier[-_SETTLED_AFTER:]
    return (
        bool(old)
        and all(work.has_flops_of(latest) for work in new)
        and all(work.has_flops_of(old[0]) and not work.has_flops_of(latest) for work in old)
    )
