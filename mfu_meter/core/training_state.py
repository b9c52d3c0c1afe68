"""Reads what a checkpoint restores, whatever wrote it: a few weights, and the optimizer's and scheduler's counts."""

import gc
import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mfu_meter.base.files import digest
from mfu_meter.flops.models import Models
from mfu_meter.goodput.points import Point
from mfu_meter.goodput.totals import Progress
from mfu_meter.torch_glue import private

_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 3, 64
_SAMPLED_STATES = 8  # of an optimizer; one of a weight that seldom gets a gradient has counted fewer updates


class TrainingState:
    """For the training thread, but for `schedule`. Reading a device's values waits for it."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._optimizer: Callable[[], Any] = lambda: None
        self._scheduler: Callable[[], Any] = lambda: None

    @property
    def schedule(self) -> int | None:
        return count if isinstance(count := getattr(self._scheduler(), "last_epoch", None), int) else None

    def shapes(self) -> str | None:
        """A digest. It leaves vectors out, since FSDP's flat shards follow the number of ranks."""
        models = self._models.alive()
        weights = (each for model in models for each in model.parameters() if not is_lazy(each))
        return (
            digest(repr(sorted({tuple(each.shape) for each in weights if each.ndim > 1})), 16)
            if models
            else None
        )

    def follow(self, optimizer: Any) -> None:
        """A scheduler is sought only where the optimizer has counted nothing, since that takes a walk of the heap."""
        self._optimizer = weakref.ref(optimizer)
        if self._updates() or not any("initial_lr" in group for group in optimizer.param_groups):
            return
        holders = gc.get_referrers(optimizer)
        attributes = [each for each in holders if type(each) is dict and "last_epoch" in each]
        for each in (*holders, *(gc.get_referrers(*attributes) if attributes else ())):
            if hasattr(type(each), "get_last_lr"):
                self._scheduler = weakref.ref(each)

    def read(self) -> Point:
        picked = [
            (each.ndim, list(_values_of(each))) for model in self._models.alive() for each in _picked(model)
        ]
        digests = sorted(digest(repr(values), 8) for _, values in picked if values)
        # Vectors, such as a norm's, keep their signs from one start to the next.
        signs = "".join("+" if value > 0 else "-" for ndim, values in picked if ndim > 1 for value in values)
        return Point(Progress(), " ".join(digests) or None, self._updates(), self.schedule, signs or None)

    def _updates(self) -> float | None:
        if (optimizer := self._optimizer()) is None:
            return None
        states = (*optimizer.param_groups, *islice(optimizer.state.values(), _SAMPLED_STATES))
        counts = [each["step"] for each in states if isinstance(each, dict) and "step" in each]
        values = [
            value for each in counts for value in (_values_of(each) if isinstance(each, Tensor) else [each])
        ]
        return max(
            (each for each in values if isinstance(each, int | float)), default=None if optimizer.state else 0
        )


def _picked(model: nn.Module) -> list[nn.Parameter]:
    """A few of the weights that it trains, spread over its depth: matrices, and others."""
    trained = [each for each in model.parameters() if each.requires_grad and not is_lazy(each)]
    kinds = ([each for each in trained if (each.ndim > 1) == is_matrix] for is_matrix in (True, False))
    return [each for kind in kinds for each in kind[:: -math.ceil(len(kind) / _SAMPLED_WEIGHTS) or -1]]


def _values_of(tensor: Tensor) -> Iterable[float]:
    """Its first few on this rank. A tensor that is lazy, on the meta device or of an odd kind has none."""

    def read() -> list[float]:
        local = getattr(tensor, "_local_tensor", tensor).detach()
        return local.as_strided([min(local.numel(), _SAMPLED_VALUES)], [1]).tolist()  # type: ignore[no-any-return]

    with suppress(RuntimeError, ValueError, TypeError):
        return private.without_modes(partial(private.without_function_modes, read))
    return ()
