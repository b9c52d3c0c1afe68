"""`Meter`: the explicit way in, and the handle that every other way in gives back."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from mfu_meter.core.core import Core
from mfu_meter.core.opening import open_core
from mfu_meter.core.scopes import Scope, StepScope, timed_batches, users_phase
from mfu_meter.flops.models import as_models
from mfu_meter.flops.overrides import NO_OVERRIDES, shared_overrides
from mfu_meter.options import Keywords, read_options
from mfu_meter.report.job import Job
from mfu_meter.report.text import job_text
from mfu_meter.snapshot import Details, Snapshot, snapshot_of
from mfu_meter.torch_glue.private import is_dynamo_compiling, never_compiled

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Batch = TypeVar("Batch")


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
        models = as_models(model)
        self._use(core := open_core(models, read_options(options)))
        if core and core.options.no_grad != "auto":
            core.problems.attempt("hooking the models", core.rollouts.passes.listen, core.rollouts)
        if core and models:
            handle, own = weakref.ref(self), core.models
            core.is_left_over = lambda new_models: handle() is None and not own.are_alive

    @classmethod
    def _of(
        cls, core: Core | None, last: Details | None = None, state: dict[str, Any] | None = None
    ) -> Meter:
        """A handle on an adapter's core. With none it is off, and may hold the last figures of another process."""
        meter = cls.__new__(cls)
        meter._use(core, last, state)
        return meter

    def _use(
        self, core: Core | None, last: Details | None = None, state: dict[str, Any] | None = None
    ) -> None:
        self._core, self._last, self._state = core, last, state or {}
        self._phase_names: set[str] = set()

    @property
    def port(self) -> int | None:
        """The port that the live page and /metrics are served on, or None."""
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
        if is_dynamo_compiling() or (core := self._core) is None:
            return nullcontext()
        overrides = NO_OVERRIDES
        if samples is not None or tokens is not None or flops is not None:
            overrides = shared_overrides(
                _amount(core, "samples", samples),
                _amount(core, "tokens", tokens),
                _amount(core, "flops", flops),
            )
        return StepScope(core, batch, overrides)

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The same batches, with the wait for each booked as `data_wait`. It keeps the loader's `len()`."""
        return timed_batches(loader, self._core)

    @never_compiled
    def phase(self, name: str) -> AbstractContextManager[None]:
        """Book what runs inside to `eval`, `checkpoint` or a name of your own, and not to train time."""
        if is_dynamo_compiling():
            return nullcontext()
        return users_phase(self._core, name, self._phase_names)

    @never_compiled
    def rollout(self) -> AbstractContextManager[None]:
        """Wrap the gathering of experience: generation, environment steps, rewards, or a wait for a server.

        It is progress, as a step is. Each call of a model in it is counted, and the rest is waiting.
        """
        if is_dynamo_compiling():
            return nullcontext()
        return Scope(self._core, None)

    def snapshot(self) -> Snapshot:
        """This rank's figures now. It may be called from any thread, and after `close()`."""
        return snapshot_of(self._core.details() if self._core else self._last or Details(run=""))

    def report(self) -> str:
        """The whole report, as text of at most 80 columns."""
        return job_text(job) if (job := self._job()) else ""

    def metrics(self) -> dict[str, float]:
        """The recent figures for an experiment tracker, as in `wandb.log(meter.metrics())`.

        It never waits for the device. What is unknown is left out.
        """
        if self._core:
            with self._core.problems.guard("reading the recent figures"):
                return self._core.recent()
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Put this in each checkpoint, so that goodput covers the whole run across restarts."""
        return self._core.storage.state_dict() if self._core else self._state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Continue the run that saved `state`. Steps taken since it was saved become `lost`."""
        if self._core:
            self._core.storage.load_state_dict(state)

    def close(self, failed: bool | None = None) -> None:
        """Flush the last figures, free the port and print the summary. At exit this happens by itself.

        `failed` says how the run ended. Without it, a run that is closed while an exception is being handled is
        taken to have failed, and one that a signal has cut short or that is below its `total_steps` has stopped.
        """
        if self._core:
            self._core.close(failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._core:
            self._core.close_after(error)

    def _repr_html_(self) -> str | None:
        """What a notebook shows. None makes it fall back on the plain `repr`."""
        from mfu_meter.report.html import notebook_html  # here, so that a training job does not import jinja2

        return notebook_html(job) if (job := self._job()) else None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model or a dataset that refers to its meter can still be pickled. The copy is switched off."""
        return _switched_off, ()

    def _job(self) -> Job | None:
        if self._core:
            return self._core.job()
        return Job([self._last], is_from_rank=True) if self._last else None


def _amount(core: Core, name: str, value: Any) -> float | None:
    if value is None or (type(value) is int and value >= 0):
        return value
    if not core.is_open:
        return None
    with suppress(TypeError, ValueError, RuntimeError):
        if getattr(value, "is_cpu", True) and 0 <= float(value) < math.inf:
            return float(value)
    core.problems.count(
        f"step({name}=...) is ignored. Give a Python number of zero or more: reading a tensor on the "
        "device would make the step wait for it.",
        key=name,
    )
    return None


def _switched_off() -> Meter:
    """Users' pickles name this function."""
    return Meter._of(None)
