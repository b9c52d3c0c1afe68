"""Tells whether a script that has made no optimizer trains: by hand, or with one from the process that started it."""

from torch.optim import Optimizer

from mfu_meter.adapters.hooks.attach import Hooks
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import Arguments
from mfu_meter.torch_glue.private import in_backward

_BACKWARDS_OF_A_LOOP = 2  # one may be a check or a warm-up, before an optimizer or a Trainer is made


class TrainingCheck:
    """It confirms the tentative core once the script is seen to train."""

    def __init__(self, hooks: Hooks, optimizers: list[Optimizer]) -> None:
        self._hooks = hooks
        self._optimizers = optimizers
        self._backwards_to_go = 1 if optimizers else _BACKWARDS_OF_A_LOOP
        events.backward.listen(hooks.core.closing, left=hooks.safely(self._after_backward))

    @property
    def trains(self) -> bool:
        return not self._backwards_to_go

    def _after_backward(self, call: Arguments, has_raised: bool) -> None:
        finder = self._hooks.finder
        if finder.is_for_weights(call) and not (self.trains or has_raised or in_backward()):
            self._backwards_to_go -= 1
            if self.trains:
                while self._optimizers:  # not before, since a worker that only infers inherits them too
                    finder.expect(self._optimizers.pop())
                self._hooks.core.confirm()
