"""Counts a CUDA graph while it is captured, since a replay runs no op and no hook that could be seen."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from sys import _getframe
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.counting import fingerprint
from mfu_meter.flops.counting.count import Count, Depth
from mfu_meter.flops.counting.graphs import Graph
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.models import Models
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import Arguments

_MOST_PASSES = 256  # that are kept of one capture, since each is announced again at every replay
_BACKWARD_APART = (
    "a CUDA graph holds the forward of an op that has a formula, but not its backward, which is then counted only "
    "by the ops that it shows. Capture both in one graph, or pass flops_per_step."
)


class CapturedPass(NamedTuple):
    """An outermost call of a module, or a run of a compiled graph outside any."""

    callee: weakref.ref[nn.Module] | Graph
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # as `shapes_of` gives them
    has_grad: bool
    follows_backward: bool  # and so has a batch of its own, as under accumulation


@dataclass(eq=False)
class Capture:
    """What one replay of a CUDA graph does. It never changes once the capture has ended."""

    # By the option `attention`. A meter that finds no count here was not open during the capture.
    counts: dict[str, Count] = field(default_factory=dict)
    passes: list[CapturedPass] = field(default_factory=list)
    has_backward: bool = False
    accumulates: bool = False  # it has a `backward()`, and not only an `autograd.grad()`
    updates: list[weakref.ref[Any] | None] = field(default_factory=list)  # None for a compiled one
    tag: int = field(default_factory=fingerprint.new_tag)


class CaptureCounter(StepCounter):
    """It also notes the passes, backward passes and updates that it sees, which `total` leaves in `capture`."""

    def __init__(self, attention: str, models: Models, capture: Capture) -> None:
        super().__init__(attention, models, Depth.BYTES, lambda: private.is_active(self))
        self._capture = capture
        self._passes: list[CapturedPass] = []
        self._updates: list[weakref.ref[Any] | None] = []
        self._accumulates = self._has_just_accumulated = False
        self._last_keywords: object = None  # of the latest call. Each has a dictionary of its own.

    def watch_loop(self, until: Cleanup) -> None:
        events.backward.listen(until, left=self._after_backward)
        events.updates.use(until, self._after_update)

    def run_graph(self, graph: Graph, compiled: Any, /, *args: Any) -> Any:
        self.safely("a captured pass", partial(self._note_pass, graph, args))
        return super().run_graph(graph, compiled, *args)

    def total(self) -> Count:
        count, capture = super().total(), self._capture
        # What the host computed during the capture is not done again.
        count.works = {device: work for device, work in count.works.items() if device.type != "cpu"}
        if self.overrides.await_formulas:
            count.doubts.add(_BACKWARD_APART)
        capture.passes, capture.updates = self._passes, self._updates
        capture.has_backward, capture.accumulates = self.saw_backward, self._accumulates
        capture.counts[self.attention] = count
        return count

    def _observe(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.safely("a captured pass", self._note_pass)
        super()._observe(op, name, args, kwargs, result)

    def _note_pass(self, graph: Graph | None = None, args: Sequence[Any] = ()) -> None:
        if private.in_backward() or self.is_redirected or len(self._passes) == _MOST_PASSES:
            return
        call, has_grad = private.outermost_module_call(_getframe()), torch.is_grad_enabled()
        if call is None:
            self._last_keywords = None
            if graph is not None:
                self._add_pass(graph, tuple(args), {})
        elif call.kwargs is not self._last_keywords:
            self._last_keywords = call.kwargs
            self._add_pass(weakref.ref(call.module), call.args, call.kwargs)
        elif has_grad:  # its first op may have been in a Function's forward, or in a frozen part
            self._passes[-1] = self._passes[-1]._replace(has_grad=True)

    def _add_pass(self, callee: weakref.ref[nn.Module] | Graph, *arguments: Any) -> None:
        follows_backward, self._has_just_accumulated = self._has_just_accumulated, False
        self._passes.append(
            CapturedPass(callee, shapes_of(arguments), torch.is_grad_enabled(), follows_backward)
        )

    @private.never_compiled
    def _after_backward(self, call: Arguments, has_raised: bool) -> None:
        if private.is_active(self) and call.kwargs.get("accumulate_grad", True) and not private.in_backward():
            self._accumulates = self._has_just_accumulated = True

    @private.never_compiled
    def _after_update(self, optimizer: object) -> None:
        if private.is_active(self):
            self._updates.append(None if optimizer is None else weakref.ref(optimizer))


def shapes_of(batch: Any) -> Any:
    """A batch that holds no activation's memory. Ids and masks are kept, as each replay finds new values in them."""

    def emptied(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
            return nn.Parameter(empty, value.requires_grad) if isinstance(value, nn.Parameter) else empty
        return value

    return private.tree_map(emptied, batch)
