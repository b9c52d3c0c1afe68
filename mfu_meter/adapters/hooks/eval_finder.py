"""Opens and closes the phase `eval` in a loop that does not say when it evaluates."""

from mfu_meter.adapters.hooks.eval_heuristics import EvalHeuristics
from mfu_meter.adapters.hooks.trained_models import TrainedModels
from mfu_meter.core.hooked_model import HookedModel
from mfu_meter.core.interface import InferringCore
from mfu_meter.timing.phases import OTHER


class EvalFinder:
    """The step finder calls it, and changes it only on the training thread."""

    def __init__(self, core: InferringCore, trained: TrainedModels, heuristics: EvalHeuristics) -> None:
        self.is_open = False  # the open `eval` phase is its own
        self.takes_no_grad = False  # every pass without a gradient is evaluation, until the next one with
        self._core = core
        self._trained = trained
        self._heuristics = heuristics
        self._last_prefix: tuple[int, int] | None = None  # after which step, and of how many passes

    def takes_pass(self, hooked: HookedModel, trains: bool) -> bool:
        trains_in_eval_mode = self._heuristics.trains_in_eval_mode
        if not trains and (self.takes_no_grad or hooked.is_trained):
            return self.takes_no_grad or not hooked.in_train_mode
        return (
            not trains_in_eval_mode
            and (trains_in_eval_mode is False or not trains)
            and self._trained.in_eval_mode
        )

    def takes_fetch(self, source: object) -> bool:
        """For one that is in no step."""
        heuristics = self._heuristics
        seems_so = self.takes_no_grad or (
            heuristics.trains_in_eval_mode is False and self._trained.in_eval_mode
        )
        return seems_so and not heuristics.feeds_training(source)

    def takes_prefix(self, steps: int, passes: int) -> bool:
        """A prefix that was taken for evaluation, and then comes before the next step too, was a teacher's work."""
        if self._last_prefix == (steps - 1, passes):
            self._core.note_missed_pass()
        if was_evaluation := self._heuristics.prefix_was_evaluation(passes):
            self._last_prefix = steps, passes
        return was_evaluation

    def switch(self, phase: str | None) -> None:
        """None closes the phase, if it is open."""
        if phase is not None or self.is_open:
            self.is_open = phase is not None
            self._core.switch(phase or OTHER)

    def end(self) -> None:
        self.takes_no_grad = False
        self.switch(None)
