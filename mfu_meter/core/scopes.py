"""The context managers and the iterable that `Meter` hands to a training loop."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import ContextDecorator
from operator import itemgetter
from typing import Any, Generic, TypeVar

from mfu_meter.core.live import Core
from mfu_meter.core.recorder import Recorder
from mfu_meter.flops.estimating.estimator import Given
from mfu_meter.timing.phases import DATA_WAIT
from mfu_meter.torch_glue.private import never_compiled

Batch = TypeVar("Batch")


class StepScope:
    __slots__ = ("_is_open", "batch", "core", "given")
    core: Core
    batch: Any
    given: Given

    @never_compiled
    def __enter__(self) -> None:
        batch, self.batch = self.batch, None  # so that the loop can free it
        recorder = self.core.recorder
        if recorder.in_step:
            self.core.problems.warn(
                "a step began inside another, so the outer one is dropped. Wrap each micro-batch once."
            )
        self._is_open = recorder.begin_step(batch, self.given)

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._is_open and kind is None:
            self.core.recorder.end_step()
        elif self._is_open:
            self.core.recorder.abandon_step()


class PhaseScope(ContextDecorator):
    """Without a recorder it does nothing, so that a meter that is off hands out the same kinds of object."""

    def __init__(self, recorder: Recorder | None, name: str) -> None:
        self._recorder = recorder
        self._name = name
        self._entered: list[bool] = []

    @never_compiled
    def __enter__(self) -> None:
        self._entered.append(self._recorder is not None and self._recorder.enter(self._name))

    @never_compiled
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._entered.pop() and self._recorder is not None:
            # `sys.exit` often follows a save inside its block.
            self._recorder.leave(self._name, error is not None and not isinstance(error, SystemExit))


class _StandIn(Generic[Batch]):
    """Passes for the loader or the iterator that it wraps. A copy of it is a copy of that."""

    def __init__(self, inner: Any, recorder: Recorder | None) -> None:
        self._inner = inner
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self._inner],)


class _Batches(_StandIn[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        with PhaseScope(self._recorder, DATA_WAIT):  # starting workers is waiting too
            source = iter(self._inner)
        return (_SizedFetches if isinstance(source, Sized) else _Fetches)(source, self._recorder)

    def __getitem__(self, index: Any) -> Any:
        with PhaseScope(self._recorder, DATA_WAIT):
            return self._inner[index]

    def __next__(self) -> Batch:
        if "_started" not in vars(self):
            self._started = iter(self)
        return next(self._started)


class _Fetches(_StandIn[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        recorder = self._recorder
        if recorder is None or not recorder.enter(DATA_WAIT):
            return next(self._inner)  # type: ignore[no-any-return]
        try:
            return next(self._inner)  # type: ignore[no-any-return]
        finally:
            recorder.leave(DATA_WAIT)


class _SizedBatches(_Batches[Batch]):
    def __len__(self) -> int:
        return len(self._inner)


class _SizedFetches(_Fetches[Batch]):
    def __len__(self) -> int:
        return len(self._inner)


def timed_batches(loader: Iterable[Batch], recorder: Recorder | None) -> Iterable[Batch]:
    return (_SizedBatches if isinstance(loader, Sized) else _Batches)(loader, recorder)
