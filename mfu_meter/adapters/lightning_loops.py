"""Times the parts of Lightning's loops themselves.

Hooks would not do: there is none around a fetch or a save, and whether a callback's work fell inside a
step or a validation would depend on its place in the list.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from mfu_meter.adapters.trainers import in_phase
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.live import Core
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT, EVAL
from mfu_meter.torch_glue.patches import patch


def wrap_loops(core: Core, trainer: Any) -> bool:
    """Whether the steps are wrapped. Each part that has moved costs its own figures and one warning."""
    recorder = core.recorder
    awaits_fetch = False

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
                        recorder.begin_step(args[-1]["batch"])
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
            nonlocal awaits_fetch
            if not recorder.enter(DATA_WAIT):
                return original(loader)
            try:
                fetched = original(loader)
            finally:
                recorder.leave(DATA_WAIT)
            if awaits_fetch:
                awaits_fetch = False
                recorder.begin_step(fetched[0])
            elif recorder.in_step:
                recorder.add_batch(fetched[0])
            return fetched

        return fetch

    def wrap_steps() -> None:
        epoch_loop = trainer.fit_loop.epoch_loop
        owners = [type(loop) for loop in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization)]
        for owner in owners:
            patch(steps_cleanup, owner, "run", stepping)

    def wrap_fetches() -> None:
        # `lightning.pytorch` and `pytorch_lightning` each have classes of their own.
        package = type(trainer.fit_loop).__module__.partition(".loops")[0]
        loader = import_module(f"{package}.utilities.combined_loader").CombinedLoader
        patch(core.closing, loader, "__iter__", in_phase(recorder, DATA_WAIT))
        patch(core.closing, loader, "__next__", fetching)

    # On the classes, because a Trainer with closures among its attributes could no longer be pickled.
    with core.problems.guard("timing Lightning's fetches"):
        wrap_fetches()
    with core.problems.guard("timing Lightning's validation"):
        patch(core.closing, type(trainer.fit_loop.epoch_loop.val_loop), "run", in_phase(recorder, EVAL))
    with core.problems.guard("timing Lightning's checkpoints"):
        patch(core.closing, type(trainer), "save_checkpoint", in_phase(recorder, CHECKPOINT))
    core.closing.add((steps_cleanup := Cleanup()).run)
    with core.problems.guard("wrapping Lightning's steps, so hooks time them instead"):
        wrap_steps()
        return True
    steps_cleanup.run()
    return False
