"""Times the parts of Lightning's loops themselves.

Hooks would not do: there is none around a fetch or a save, and whether a callback's work fell inside a
step or a validation would depend on its place in the list.
"""

import math
from collections.abc import Callable
from typing import Any

from mfu_meter.adapters import lightning_private
from mfu_meter.adapters.trainers import as_step, in_phase, time_fetches
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.core import Core
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT, EVAL
from mfu_meter.torch_glue.patches import patch

_NESTING = (dict, list, tuple)


def wrap_loops(core: Core, trainer: Any) -> bool:
    """Whether the steps are wrapped. Each part that has moved costs its own figures and one warning."""
    recorder, awaits_fetch = core.recorder, False
    loaders = None  # of the latest fetch

    def begin(batch: Any) -> None:
        if not isinstance(loaders, _NESTING):
            recorder.begin_step(batch)
            return
        first, *others = _batch_of_each(loaders, batch)
        if recorder.begin_step(first):
            for each in others:
                recorder.add_call(each, is_new_batch=True)

    def stepping(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal awaits_fetch
            is_ours = False
            try:
                is_ours = args[0].trainer is trainer  # a callback may fit a probe with a Trainer of its own
                if is_ours:
                    # `training_step(dataloader_iter)` is given no batch, and fetches for itself.
                    awaits_fetch = "batch" not in args[-1]
                    if not awaits_fetch:
                        begin(args[-1]["batch"])
            except Exception as error:
                core.problems.failed("reading Lightning's step", error)
            if not is_ours:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                recorder.abandon_step()
                raise
            finally:
                awaits_fetch = False
            recorder.end_step()
            return result

        return run

    def fetching(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def fetch(loader: Any) -> Any:
            nonlocal awaits_fetch, loaders
            if not recorder.enter(DATA_WAIT):
                return original(loader)
            loaders = loader.iterables
            try:
                fetched = original(loader)
            finally:
                recorder.leave(DATA_WAIT)
            if awaits_fetch:
                awaits_fetch = False
                begin(fetched[0])
            elif core.loop.in_step:
                recorder.add_call(fetched[0], is_new_batch=True)
            return fetched

        return fetch

    def wrap_steps() -> None:
        for owner in lightning_private.step_loops(trainer):
            patch(steps_cleanup, owner, "run", stepping)

    def wrap_fetches() -> None:
        loader = lightning_private.combined_loader(trainer)
        patch(core.closing, loader, "__iter__", in_phase(core, DATA_WAIT))
        patch(core.closing, loader, "__next__", fetching)

    # On the classes, because a Trainer with closures among its attributes could no longer be pickled.
    with core.problems.guard("timing Lightning's fetches"):
        wrap_fetches()
    with core.problems.guard("timing Lightning's validation"):
        patch(core.closing, lightning_private.validation_loop(trainer), "run", in_phase(core, EVAL))
    with core.problems.guard("timing Lightning's checkpoints"):
        patch(core.closing, type(trainer), "save_checkpoint", in_phase(core, CHECKPOINT))
    core.closing.add((steps_cleanup := Cleanup()).run)
    with core.problems.guard("wrapping Lightning's steps, so hooks time them instead"):
        wrap_steps()
        return True
    steps_cleanup.run()
    return False


def _batch_of_each(loaders: Any, batch: Any) -> list[Any]:
    """Lightning nests the batches of several loaders as those are nested. One that has run out may give None."""
    if not (isinstance(loaders, _NESTING) and type(batch) is type(loaders) and len(batch) == len(loaders)):
        return [batch]
    pairs = zip(
        *(each.values() if isinstance(each, dict) else each for each in (loaders, batch)), strict=True
    )
    return [each for pair in pairs for each in _batch_of_each(*pair) if each is not None] or [batch]


def total_steps(trainer: Any) -> int | None:
    """None where Lightning's estimate does not hold, or where asking for it would load the data."""
    has_schedule = any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks)
    if (
        has_schedule
        or trainer.train_dataloader is None
        or not trainer.lightning_module.automatic_optimization
    ):
        return None
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < math.inf else None


def wrap_prediction(core: Core, trainer: Any) -> None:
    """For one `predict`, until the core closes."""
    with core.problems.guard("wrapping Lightning's predict_step"):
        patch(core.closing, type(trainer.strategy), "predict_step", as_step(core, position=1, name="batch"))
    time_fetches(core)
