"""Times the parts of the Hugging Face Trainer's loop. All of its private names that the meter leans on are here.

The Trainer's own methods are wrapped, because no hook is given the batch, and none is around a fetch or a save.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from mfu_meter.adapters import trl_private
from mfu_meter.adapters.trainers import as_step, in_phase, time_fetches
from mfu_meter.core.core import Core
from mfu_meter.core.scopes import Scope
from mfu_meter.flops.overrides import NO_OVERRIDES
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT, EVAL
from mfu_meter.torch_glue.patches import Wrap, patch

# In `trainer_state.json`. Under the callback's class name, a resume could swap the user's callback for a new one.
_STATE_KEY = "mfu_meter"
_PARTS_OF_AN_EPOCH = ("get_batch_samples", "training_step", "_maybe_log_save_evaluate")


def calling_instance_of(trainer_class: type) -> Any:
    """No hook is given the Trainer, so it is found on the stack."""
    for frame in _callers():
        if "self" in frame.f_code.co_varnames and isinstance(
            found := frame.f_locals.get("self"), trainer_class
        ):
            return found
    raise LookupError("the callback was not called by a transformers.Trainer")


def batch_size_search(args: Any) -> FrameType | None:
    """The running call of `train`, if it has `auto_find_batch_size`. All its tries have that in common."""
    calls = (frame for frame in _callers() if frame.f_code.co_name == "train")
    return next(calls, None) if getattr(args, "auto_find_batch_size", False) else None


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def saved_state(trainer_state: Any) -> object:
    """The meter's state in the checkpoint that is being resumed, or None."""
    return trainer_state.stateful_callbacks.get(_STATE_KEY)


def wrap_trainer(core: Core, trainer: Any, close: Callable[[BaseException], None]) -> None:
    """Until the core closes. `close` is given the error if `train` will raise, which no hook tells of."""

    def beginning(original: Callable[..., Any]) -> Callable[..., Any]:
        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            core.recorder.begin_step(inputs)
            return original(model, inputs, *args, **kwargs)

        return training_step

    def ending(original: Callable[..., Any]) -> Callable[..., Any]:
        def on_step_end(*args: Any, **kwargs: Any) -> Any:
            core.recorder.end_step()  # before any callback, wherever this one is in the list
            return original(*args, **kwargs)

        return on_step_end

    def saving(original: Callable[..., Any]) -> Callable[..., Any]:
        def save(*args: Any, **kwargs: Any) -> Any:
            with core.problems.guard("saving the meter's state"):
                trainer.state.stateful_callbacks[_STATE_KEY] = core.storage.state_dict()
            return original(*args, **kwargs)

        return in_phase(core, CHECKPOINT)(save)

    def logging(original: Callable[..., Any]) -> Callable[..., Any]:
        def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            with core.problems.guard("logging to the Trainer"):
                if "loss" in logs or "train_runtime" in logs:
                    logs.update({**core.recent(), **logs})
            return original(logs, *args, **kwargs)

        return log

    has_rollouts = hasattr(trainer, trl_private.ROLLOUT)
    wraps: list[tuple[Any, str, Wrap]] = [
        *(_around_rollouts(core, trainer) if has_rollouts else [(trainer, "training_step", beginning)]),
        (trainer.callback_handler, "on_substep_end", ending),
        (trainer.callback_handler, "on_step_end", ending),
        (trainer, "get_batch_samples", in_phase(core, DATA_WAIT)),
        (trainer, "evaluate", in_phase(core, EVAL)),
        (trainer, "predict", in_phase(core, EVAL)),
        (trainer, "log", logging),
        (trainer, "_save_checkpoint", saving),
        *_watching_for_errors(core, trainer, close),
    ]
    for owner, name, wrap in wraps:
        with core.problems.guard(f"wrapping the Trainer's {name}"):
            patch(core.closing, owner, name, wrap)
    core.loop.trains = True
    core.models.add(trainer.model_wrapped)


def wrap_prediction(core: Core, trainer: Any) -> None:
    """For one `predict`, until the core closes."""
    core.models.add(trainer.model)
    with core.problems.guard("wrapping the Trainer's prediction_step"):
        patch(core.closing, trainer, "prediction_step", as_step(core, position=1, name="inputs"))
    time_fetches(core)


def begin_next_try(core: Core, trainer: Any) -> None:
    """`auto_find_batch_size` has gone back to the first step, or to the checkpoint that it resumed."""
    _end_try(core)  # in case the error came from where it could not be seen
    core.models.add(trainer.model_wrapped)


def _end_try(core: Core) -> None:
    core.recorder.abandon_step()
    core.storage.start_over()


def _will_try_again(trainer: Any, error: BaseException) -> bool:
    if not trainer.args.auto_find_batch_size or trainer._train_batch_size <= 1:
        return False
    return bool(sys.modules["accelerate.utils.memory"].should_reduce_batch_size(error))


def _watching_for_errors(
    core: Core, trainer: Any, close: Callable[[BaseException], None]
) -> list[tuple[Any, str, Wrap]]:
    """`train` has begun already, so what it calls is wrapped instead."""
    is_inside = False  # one of those, which may still catch the error of another

    def watching(original: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return original(*args, **kwargs)
            try:
                is_inside = True
                return original(*args, **kwargs)
            except BaseException as error:
                goes_on = False
                with core.problems.guard("following auto_find_batch_size"):
                    goes_on = _will_try_again(trainer, error)
                _end_try(core) if goes_on else close(error)
                raise
            finally:
                is_inside = False

        return watched

    def watching_updates(original: Callable[..., Any]) -> Callable[..., Any]:
        watched = watching(original)
        return lambda optimizer, *args, **kwargs: (watched if optimizer is trainer.optimizer else original)(
            optimizer, *args, **kwargs
        )

    if hasattr(trainer, "_run_epoch"):
        return [(trainer, "_run_epoch", watching)]
    # Version 4 and early releases of 5 have no method for an epoch.
    return [
        *((trainer, name, watching) for name in _PARTS_OF_AN_EPOCH),
        (trainer.callback_handler, "call_event", watching),
        (trainer.accelerator, "clip_grad_norm_", watching),
        # On its class, because an optimizer's attributes go into its copies and pickles.
        (type(trainer.optimizer), "step", watching_updates),
    ]


def _around_rollouts(core: Core, trainer: Any) -> list[tuple[Any, str, Wrap]]:
    """`training_step` is given prompts, and may generate from them. So the step begins later, with the loss."""
    awaits_loss, computes_loss = False, True

    def awaiting(original: Callable[..., Any]) -> Callable[..., Any]:
        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal awaits_loss, computes_loss
            awaits_loss = computes_loss
            if not computes_loss:
                core.recorder.begin_step(inputs)
            result = original(model, inputs, *args, **kwargs)
            if awaits_loss:  # a subclass has its own way
                awaits_loss = computes_loss = False
            return result

        return training_step

    def beginning(original: Callable[..., Any]) -> Callable[..., Any]:
        def compute_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal awaits_loss
            if awaits_loss:
                awaits_loss, amounts = False, NO_OVERRIDES
                with core.problems.guard("reading a batch"):
                    amounts = trl_private.amounts_in(inputs)
                core.recorder.begin_step(inputs, amounts)
            return original(model, inputs, *args, **kwargs)

        return compute_loss

    if trl_private.generates_elsewhere(trainer):
        core.problems.warn(
            "generation runs in an engine whose FLOPs are not seen, so its time counts as waiting."
        )
    return [
        (trainer, "training_step", awaiting),
        (trainer, "compute_loss", beginning),
        (trainer, trl_private.ROLLOUT, Scope(core, None)),
    ]
