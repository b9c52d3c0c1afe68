"""Books a `torch.save` that is a checkpoint, and tells it from one of a loss curve, a batch or some predictions."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from threading import get_ident

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mfu_meter.adapters.hooks.step_finder import StepFinder
from mfu_meter.core.core import Core
from mfu_meter.flops.batches import arrays_and_modules_in
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT
from mfu_meter.torch_glue.patches import Arguments


class SaveFinder:
    """Hooks call it from any thread, and it acts on the training thread's."""

    def __init__(self, core: Core, steps: StepFinder) -> None:
        self._core = core
        self._steps = steps
        self._saving: Arguments | None = None  # the one that opened the checkpoint phase

    def before_save(self, call: Arguments) -> None:
        loop = self._core.loop
        if loop.has_lost_its_thread():
            self._steps.take_over()
        if get_ident() != loop.thread or self._saving is not None or loop.phase == CHECKPOINT:
            return
        saved = call.args[0] if call.args else call.kwargs.get("obj")
        saves = self._core.storage.saves
        is_part_of_a_save = saves.is_open and (isinstance(saved, Tensor) or saves.has_written)
        if is_part_of_a_save:
            return
        if not self._core.storage.awaits_save and not _holds_weights(saved, self._steps.trained.by_model()):
            return
        self._steps.end_what_is_over()
        if not loop.in_step and loop.phase != DATA_WAIT:
            self._saving = call
            self._core.recorder.enter(CHECKPOINT)

    def after_save(self, call: Arguments, has_raised: bool) -> None:
        if self._saving is call:
            if self._core.loop.phase == CHECKPOINT:
                self._core.recorder.leave(CHECKPOINT, has_raised)
                if not has_raised:
                    self._core.storage.saves.follow_rest()
            self._saving = None


def _holds_weights(saved: object, trained: Iterable[Sequence[Tensor]]) -> bool:
    """Whether it holds the weights of one trained model, going by the sizes of its tensors."""
    sizes: list[int] = []
    for leaf in arrays_and_modules_in(saved):
        sizes += _sizes(leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
    return bool(sizes) and any(_cover(sizes, weights) for weights in trained)


def _cover(sizes: list[int], weights: Sequence[Tensor]) -> bool:
    """Over half of the weights, by number or by size, is enough: some scripts leave out an embedding."""
    wanted = _sizes(weights)
    if not any(len(weight.shape) > 1 for weight in weights if not is_lazy(weight)):
        return 2 * sum(sizes) > sum(wanted)  # FSDP and ZeRO keep flat shards, and save other shapes
    found = list((Counter(sizes) & Counter(wanted)).elements())
    is_flattened = sum(wanted) in sizes
    return is_flattened or 2 * len(found) > len(wanted) or 2 * sum(found) > sum(wanted)


def _sizes(arrays: Iterable[Tensor]) -> list[int]:
    return [
        0 if is_lazy(each) or getattr(each, "is_nested", False) else math.prod(each.shape) for each in arrays
    ]
