"""Notices when a hand-written loop's calls repeat: as they were, or with each cache one token longer."""

from __future__ import annotations

from collections.abc import Hashable
from operator import add, sub

from mfu_meter.core.hooked_model import HookedModel
from mfu_meter.core.rollouts.short_cut import ShortCut, WholePath
from mfu_meter.flops.call_shapes import Call, CallShape
from mfu_meter.flops.estimating.call_pricer import StridePlan
from mfu_meter.flops.estimating.polynomial import Point
from mfu_meter.timing.phases import OTHER, WAIT
from mfu_meter.timing.step import DECODE

_LONGEST_STRIDE = 1024  # calls; each has its own marks, so the figures keep up however long it is


class Repeats:
    """For the training thread. Models that take turns each get a short cut, but only one at a time may decode."""

    def __init__(self, path: WholePath) -> None:
        self._path = path
        # Of the latest call of the whole path, if it decoded: its shape, its growth, and the stride that followed.
        self._last: CallShape | None = None
        self._growth: Point | None = None
        self._plan: StridePlan | None = None
        # A form, and a growth that it has shown twice running.
        self._steady: tuple[Hashable, Point] | None = None

    def follow(self, hooked: HookedModel, call: Call) -> None:
        """This call has just ended, by the whole path. Its model gets a short cut if the next can be foreseen."""
        path, shape = self._path, call.shape
        growth = self._expected_growth(shape if call.kind == DECODE else None)
        if path.calls.account is not None or path.loop.phase not in (OTHER, WAIT):
            return  # a rollout that may be evaluation is judged by its passes
        if growth is not None and (path.loop.phase is OTHER or path.waits.not_due > 0):
            following = call._replace(shape=shape._replace(sizes=tuple(map(add, shape.sizes, growth))))
            self._plan = path.calls.open_stride(following, growth, _LONGEST_STRIDE)
        if self._plan is not None or (call.kind != DECODE and path.reader.is_repeat):
            hooked.short_cut = ShortCut(path, hooked, call, self._plan)

    def _expected_growth(self, shape: CallShape | None) -> Point | None:
        """It outlasts calls of other forms, so that the next prompt's tokens need not show it again."""
        last, before, plan = self._last, self._growth, self._plan
        self._last, self._growth, self._plan = shape, None, None
        if plan is not None and not plan.calls:
            self._steady = None
        if shape is None:
            return None
        if plan is None and last is not None and last.form == shape.form:
            self._growth = growth = tuple(map(sub, shape.sizes, last.sizes))
            self._steady = (shape.form, growth) if growth == before and not growth[0] else None
        form, expected = self._steady or (None, ())
        return expected if form == shape.form and len(expected) == len(shape.sizes) else None
