"""The context managers and the iterable that `Meter` hands to a training loop."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import ContextDecorator
from operator import itemgetter
from typing import Any, Generic, TypeVar

from mfu_meter.base.text import as_text
from mfu_meter.core.core import Core
from mfu_meter.flops.overrides import Overrides
from mfu_meter.timing import phases
from mfu_meter.timing.phases import DATA_WAIT
from mfu_meter.torch_glue.private import never_compiled

Batch = TypeVar("Batch")

# A name with a step's number in it would otherwise grow the ledger without end.
_MOST_PHASES = 32
_LONGEST_PHASE_NAME = 100


class StepScope:
    def __init__(self, core: Core, batch: Any, overrides: Overrides) -> None:
        self._core, self._batch, self._overrides = core, batch, overrides

    @never_compiled
    def __enter__(self) -> None:
        core, batch, self._batch = self._core, self._batch, None  # so that the loop can free it
        if core.loop.in_step:
            core.problems.warn(
                "a step began inside another, so the outer one is dropped. Wrap each micro-batch once."
            )
        self._is_open = core.recorder.begin_step(batch, self._overrides)

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._is_open and kind is None:
            self._core.recorder.end_step()
        elif self._is_open:
            self._core.recorder.abandon_step()


class Scope(ContextDecorator):
    """A phase, or for no name a rollout. Without a core it does nothing.

    It can be entered again from inside itself, as a decorated function is that calls itself.
    """

    def __init__(self, core: Core | None, name: str | None) -> None:
        self._core, self._name = core, name
        self._entered: list[bool] = []

    @never_compiled
    def __enter__(self) -> None:
        if core := self._core:
            self._entered.append(
                core.recorder.enter(self._name) if self._name else core.rollouts.begin_rollout()
            )

    @never_compiled
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._core is None or not self._entered.pop():
            return
        if self._name:  # `sys.exit` often follows a save inside its block
            self._core.recorder.leave(self._name, error is not None and not isinstance(error, SystemExit))
        else:
            self._core.rollouts.end_rollout()


def users_phase(core: Core | None, name: str, names: set[str]) -> Scope:
    """It checks the name, and keeps the number of `names` bounded."""
    name = as_text(name)[:_LONGEST_PHASE_NAME]
    if core and (name in phases.RESERVED or not name.strip()):
        core.problems.warn(f"phase({name!r}) is ignored, as only the meter books that. Pick another name.")
        return Scope(None, name)
    if name not in phases.OF_A_PROCESS and len(names) < _MOST_PHASES:
        names.add(name)
    return Scope(core, name if name in phases.OF_A_PROCESS or name in names else phases.OVERFLOW)


class _Proxy(Generic[Batch]):
    """Passes for the loader or the iterator that it wraps. A copy of it is a copy of that."""

    def __init__(self, inner: Any, core: Core | None) -> None:
        self._inner, self._core = inner, core

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self._inner],)


class _Batches(_Proxy[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        with Scope(self._core, DATA_WAIT):  # starting workers is waiting too
            source = iter(self._inner)
        return (_SizedFetches if isinstance(source, Sized) else _Fetches)(source, self._core)

    def __getitem__(self, index: Any) -> Any:
        with Scope(self._core, DATA_WAIT):
            return self._inner[index]

    def __next__(self) -> Batch:
        if "_started" not in vars(self):
            self._started = iter(self)
        return next(self._started)


class _Fetches(_Proxy[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        core = self._core
        if core is None or not core.recorder.enter(DATA_WAIT):
            return next(self._inner)  # type: ignore[no-any-return]
        try:
            return next(self._inner)  # type: ignore[no-any-return]
        finally:
            core.recorder.leave(DATA_WAIT)


class _SizedBatches(_Batches[Batch]):
    def __len__(self) -> int:
        return len(self._inner)


class _SizedFetches(_Fetches[Batch]):
    def __len__(self) -> int:
        return len(self._inner)


def timed_batches(loader: Iterable[Batch], core: Core | None) -> Iterable[Batch]:
    return (_SizedBatches if isinstance(loader, Sized) else _Batches)(loader, core)
