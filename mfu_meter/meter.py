"""`Meter`: the explicit way in, and the handle that every other way in gives back."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from mfu_meter.base.text import as_text
from mfu_meter.core import exit_status as ending
from mfu_meter.core.live import Core
from mfu_meter.core.scopes import PhaseScope, StepScope, timed_batches
from mfu_meter.core.support import is_on
from mfu_meter.flops.estimating.estimator import NOTHING_GIVEN
from mfu_meter.flops.estimating.models import as_models
from mfu_meter.options import Keywords, read_options
from mfu_meter.report.text import report_text
from mfu_meter.snapshot import Details, Snapshot, snapshot_of
from mfu_meter.timing import phases
from mfu_meter.torch_glue.private import is_dynamo_compiling, never_compiled

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Batch = TypeVar("Batch")

_MOST_PHASES = 32
_LONGEST_PHASE_NAME = 100


class Meter:
    """Measures the MFU and goodput of a training loop, and serves them to Prometheus.

        with Meter(model) as meter:
            for batch in meter.batches(loader):
                with meter.step(batch):
                    ...  # forward, backward, update

    docs/options.md lists the options. A wrong one raises here; after that, nothing in the meter does.
    """

    def __init__(
        self, model: nn.Module | Sequence[nn.Module] | None = None, **options: Unpack[Keywords]
    ) -> None:
        models, checked = as_models(model), read_options(options)
        self._adopt(core := Core(models, checked) if is_on(checked) else None)
        if core is not None and models:
            handle, own = weakref.ref(self), core.models
            core.is_left_over = lambda new_models: handle() is None and not own.are_alive

    @classmethod
    def _of(
        cls, core: Core | None, last: Details | None = None, state: dict[str, Any] | None = None
    ) -> Meter:
        """A handle on an adapter's core, or on what one that ran in another process has left."""
        meter = cls.__new__(cls)
        meter._adopt(core)
        meter._last, meter._last_state = last or meter._last, state or {}
        return meter

    def _adopt(self, core: Core | None) -> None:
        self._core = core
        self._last = Details(run="")
        self._last_state: dict[str, Any] = {}
        self._phases: set[str] = set()

    @property
    def port(self) -> int | None:
        """The port that /metrics is served on, or None."""
        return self._core.port if self._core else None

    @never_compiled
    def step(
        self,
        batch: Any = None,
        *,
        samples: float | None = None,
        tokens: float | None = None,
        flops: float | None = None,
    ) -> AbstractContextManager[None]:
        """Wrap one micro-batch's forward, backward and update. The keywords override what is inferred."""
        if is_dynamo_compiling() or self._core is None:
            return nullcontext()
        given = NOTHING_GIVEN
        if samples is not None or tokens is not None or flops is not None:
            given = (
                self._amount("samples", samples),
                self._amount("tokens", tokens),
                self._amount("flops", flops),
            )
        scope = StepScope()  # filled in here, since a call to `__init__` would be a tenth of the step's cost
        scope.core, scope.batch, scope.given = self._core, batch, given
        return scope

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The same batches, with the wait for each booked as `data_wait`. It keeps the loader's `len()`."""
        return timed_batches(loader, self._core.recorder if self._core else None)

    @never_compiled
    def phase(self, name: str) -> AbstractContextManager[None]:
        """Book what runs inside to `eval`, `checkpoint` or a name of your own, and not to train time."""
        if is_dynamo_compiling():
            return nullcontext()
        if self._core is None:
            return PhaseScope(None, name)
        name = as_text(name)[:_LONGEST_PHASE_NAME]
        if name in phases.RESERVED or not name.strip():
            self._core.problems.warn(
                f"phase({name!r}) is ignored, as only the meter books that. Pick another name."
            )
            return PhaseScope(None, name)
        if name not in phases.OF_A_PROCESS and name not in self._phases:
            if len(self._phases) < _MOST_PHASES:
                self._phases.add(name)
            else:
                name = phases.OVERFLOW
        return PhaseScope(self._core.recorder, name)

    def snapshot(self) -> Snapshot:
        """This rank's figures now. It may be called from any thread, and after `close()`."""
        return snapshot_of(self._core.details() if self._core else self._last)

    def report(self) -> str:
        """The summary, as text of at most 80 columns."""
        return self._core.report() if self._core else report_text([self._last]) if self._last.run else ""

    def state_dict(self) -> dict[str, Any]:
        """Put this in each checkpoint, so that goodput covers the whole run across restarts."""
        return self._core.state_dict() if self._core else self._last_state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Continue the run that saved `state`. Steps taken since it was saved become `lost`."""
        if self._core:
            self._core.load_state_dict(state)

    def close(self, failed: bool | None = None) -> None:
        """Flush the last figures, free the port and print the summary. At exit this happens by itself.

        `failed` says how the run ended. Without it, a run that is closed in a signal handler or while an
        exception is being handled is taken to have failed.
        """
        if self._core:
            self._core.end(
                ending.here("close() was called") if failed is None else ending.Ending(bool(failed))
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._core:
            last_exit = self._core.last_exit if type(error) is SystemExit else None
            self._core.end(
                last_exit if last_exit and last_exit.failed else ending.Ending(ending.is_failure(error))
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model or a dataset that refers to its meter can still be pickled. The copy is switched off."""
        return _switched_off, ()

    def _amount(self, name: str, value: Any) -> float | None:
        if value is None or (type(value) is int and value >= 0):
            return value
        try:
            if getattr(value, "is_cpu", True) and 0 <= float(value) < math.inf:
                return float(value)
        except (TypeError, ValueError, RuntimeError):
            pass
        if self._core:
            self._core.problems.count(
                f"step({name}=...) is ignored. Give a Python number of zero or more: reading a tensor on the "
                "device would make the step wait for it.",
                key=name,
            )
        return None


def _switched_off() -> Meter:
    return Meter._of(None)
