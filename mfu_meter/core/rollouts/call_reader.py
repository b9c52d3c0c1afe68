"""Tells what kind of call a pass of a model is, from its arguments and from the pass before it."""

from collections.abc import Hashable

from mfu_meter.core.callees import Pass
from mfu_meter.flops.batch_amounts import samples_and_tokens
from mfu_meter.flops.call_shapes import CallShape, MainInput, ModelCall, ShapeReader, main_input_of
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL

_MOST_CALLERS = 64
_MOST_SHAPES = 4096


class CallReader:
    """For hand-written loops, whose cache may be anywhere: in an argument, in the model, or in a closure.

    Whatever it is, a pass over one token of each sequence decodes, if it follows a pass over longer ones.
    """

    def __init__(self) -> None:
        self._shapes = ShapeReader()
        # The latest call decodes, and the one just before was not known as a prefill.
        self.follows_prompt = False
        self._last_model: Hashable = None
        self._last: dict[Hashable, tuple[MainInput | None, ModelCall]] = {}  # of each model
        self._calls: dict[tuple[str, CallShape], ModelCall] = {}

    def read(self, model: Hashable, seen: Pass) -> ModelCall:
        main = main_input_of(seen.args, seen.kwargs)
        shape = self._shapes.read((model, seen.graph), main, seen.args, seen.kwargs)
        before, call_before = self._last.get(model, (None, None))
        kind, kind_before = FORWARD_ONLY, call_before.kind if call_before else FORWARD_ONLY
        if main is not None and main.length is not None:
            if shape.cached_keys is not None:
                kind = DECODE if main.length == 1 and shape.cached_keys != 1 else PREFILL
            elif main.length == 1 and before and (kind_before == DECODE or _is_prompt(before, main)):
                kind = FORWARD_ONLY if seen.kwargs.get("use_cache") is False else DECODE
        self.follows_prompt = kind == DECODE and kind_before == FORWARD_ONLY and model == self._last_model
        if (call := self._calls.get((kind, shape))) is None:
            if len(self._calls) == _MOST_SHAPES:
                self._calls.clear()
            call = self._calls[kind, shape] = _new_call(kind, shape, main, seen)
        if len(self._last) == _MOST_CALLERS:
            self._last.clear()
        self._last[model], self._last_model = (main, call), model
        return call


def _new_call(kind: str, shape: CallShape, main: MainInput | None, seen: Pass) -> ModelCall:
    if main is None or main.length is None or kind == FORWARD_ONLY:
        return ModelCall(kind, shape, *samples_and_tokens(seen.batch))
    return ModelCall(kind, shape, main.rows, main.rows * main.length, main.rows)


def _is_prompt(before: MainInput, main: MainInput) -> bool:
    return before.rows == main.rows and before.length is not None and before.length > 1
