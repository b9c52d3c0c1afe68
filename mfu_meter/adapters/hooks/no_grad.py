"""Records the passes and generations that fall between a loop's steps, and books them as the judge decides."""

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.data import DataLoader

from mfu_meter.adapters.hooks.judge import Block, Judge, Seen
from mfu_meter.core.callees import Callee, Pass
from mfu_meter.core.core import Core
from mfu_meter.flops.call_shapes import MainInput, main_input_of
from mfu_meter.timing.marks import Purpose, Verdict
from mfu_meter.timing.phases import AFTER_EVAL, EVAL, OTHER, WAIT
from mfu_meter.timing.step import TRAIN

_NOTABLE_SHIFT = 0.1  # of MFU


class NoGradPasses:
    """The step finder calls it on the training thread, between steps. It opens a rollout or the phase `eval`."""

    def __init__(self, core: Core) -> None:
        self.is_open = self.in_eval = False  # a rollout of its own, or its own `eval`
        self.main: Callee | None = None  # what the latest step trained
        self.judge = Judge(core.rollouts.no_grad, core.recorder.log.now, self._decided)
        self._core, self._recorder, self._loop = core, core.recorder, core.loop
        self._rollouts, self._calls = core.rollouts, core.rollouts.calls
        self._block: Block | None = None  # of the open rollout
        self._inputs: list[weakref.ref[Tensor]] = []  # of the latest pass
        self._loaders: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._loaders_seen = self._last_started = 0
        self._latest_iterator: tuple[Callable[[], object], int] = (lambda: None), 0
        self._next_check = 4

    @property
    def only_infers(self) -> bool:
        return self._rollouts.no_grad == "work" and not self._loop.trains

    @property
    def is_evaluating(self) -> bool:
        """Or so it has seemed."""
        return self.in_eval or (self.judge.block is not None and not self.judge.block.last.in_train_mode)

    def begin_pass(self, seen: Pass) -> None:
        if self.only_infers or self._follow(block := self.judge.see_pass(self._describe(seen))):
            if not self.only_infers and block.purpose is None:
                self._inputs = [weakref.ref(each) for each in tensors_given(seen)]
            self._rollouts.begin_pass(seen)

    def begin_generation(self, callee: Callee, rows: int) -> bool:
        """Whether it is to be recorded."""
        seen = Seen(callee.tag, self._in_train_mode(callee), rows)
        return self.only_infers or self._follow(self.judge.see_generation(seen))

    def after_pass(self) -> None:
        if self.in_eval and self._loop.phase == EVAL:
            self._recorder.switch(AFTER_EVAL)

    def see_step(self, first: Pass | None) -> None:
        """Once it is sure to be training. `first` is its first pass, if it has had any."""
        judge = self.judge
        if first is not None:
            self.main = first.callee
        is_fed_anew = judge.fetched_from is not None and judge.fetched_from not in judge.training_loaders
        if judge.waiting or judge.block or is_fed_anew or not judge.has_trained:
            given = {id(each) for each in tensors_given(first)} if first and self._inputs else ()
            shares_input = any(id(each()) in given for each in self._inputs)
            judge.see_step(self._describe(first) if first else Seen(None, True, 1), shares_input=shares_input)
            self._inputs = []
            self._pass_on_doubts()
        judge.fetched_from = None

    def before_fetch(self, source: object, in_step: bool, trains_in_eval_mode: bool) -> None:
        judge, (latest, number) = self.judge, self._latest_iterator
        if latest() is not source:
            number = self._number_of(source)
        if judge.block is None and number in judge.training_loaders and not self.in_eval:
            judge.fetched_from = None if in_step else number
        elif not (in_step or self.only_infers):
            self.end_rollout()
            goes_on = judge.see_fetch(number)
            is_new = number not in judge.training_loaders and self._rollouts.no_grad != "work"
            self.switch_eval(goes_on or (is_new and not (trains_in_eval_mode or self._in_train_mode(None))))

    def switch_eval(self, is_on: bool) -> None:
        if is_on or self.in_eval:
            self.in_eval = is_on
            self._recorder.switch(EVAL if is_on else OTHER)

    def end_rollout(self, *, drops_last_wait: bool = False) -> None:
        if self.is_open:
            self._rollouts.end_pass(has_raised=True)
            self._calls.end_rollout(drops_last_wait=drops_last_wait and self._loop.phase is WAIT)
            self.is_open = False

    def end(self) -> None:
        """The loop has turned to something else."""
        self.end_rollout()
        if self.in_eval:
            self._miss_gap()  # which may have run after its last pass
        self.switch_eval(False)
        self.judge.end_block()

    def finish(self) -> None:
        """Nothing follows the last rollout, so the wait after its last call was no wait for it."""
        self.end_rollout(drops_last_wait=True)
        self.judge.finish()
        self._next_check = 0
        self._pass_on_doubts()

    def _number_of(self, source: object) -> int:
        """An iterator is known by the loader that was started last before its first fetch."""
        is_loader = isinstance(source, DataLoader)
        if (number := self._loaders.get(source)) is None:
            self._loaders_seen += is_loader
            number = self._loaders[source] = self._loaders_seen if is_loader else self._last_started
        if is_loader:
            self._last_started = number
        else:
            self._latest_iterator = weakref.ref(source), number
        return number

    def _describe(self, seen: Pass) -> Seen:
        callee, (rows, length, shape) = seen.callee, main_input_of(seen.args, seen.kwargs) or MainInput(1)
        return Seen(callee.tag, self._in_train_mode(callee), rows, callee.is_trained, length, shape)

    def _in_train_mode(self, callee: Callee | None) -> bool:
        """A teacher is always in eval mode, so it goes by the model that is trained."""
        asked = callee if callee is not None and callee.is_trained else self.main
        return asked is None or asked.is_training is not False

    def _follow(self, block: Block) -> bool:
        """Whether its passes are recorded. If so, a rollout is open for it."""
        is_eval = block.purpose is Purpose.EVAL
        if is_eval or block is not self._block:
            self.end_rollout()
        self.switch_eval(is_eval)
        if not (is_eval or self.is_open):
            self._block, self.is_open = block, True
            self._loop.trains = True
            self._calls.begin_rollout(block.number if block.purpose is None else None)
        return not is_eval

    def _decided(self, block: Block, goes_on: bool) -> float:
        if block is self._block and block.purpose is not Purpose.ROLLOUT:
            self.end_rollout()
        if block.purpose is Purpose.EVAL and block.source is None and block.steps:
            self._miss_gap()  # which may have run in its last wait
        return self._calls.settle(Verdict(block.number, block.purpose or Purpose.EVAL, goes_on))

    def _miss_gap(self) -> None:
        """Evaluation may have taken in the work that usually comes between two steps."""
        self._recorder.estimator.add_missed(self._recorder.estimator.gaps.usual_flops)

    def _pass_on_doubts(self) -> None:
        judge = self.judge
        if judge.missed_flops:
            self._recorder.estimator.add_missed(judge.missed_flops)
            judge.missed_flops = 0
        unsure = [each for each in judge.patterns.values() if not each.is_sure and each.blocks > 1]
        blocks = max((each.blocks for each in unsure), default=0)
        if self._rollouts.no_grad != "auto" or blocks <= self._next_check:
            return
        self._next_check = 2 * blocks
        reading = self._core.details().reading
        whole, training = reading.sums, reading.by_kind[TRAIN]
        if not (whole.flops_per_second and training.flops_per_second):
            return
        if any(each.is_work for each in unsure):
            factor = training.flops_per_second / whole.flops_per_second
            taken, other, option, effect = "rollouts", "evaluation", "eval", f"would be {factor:.2f}"
        else:  # without their FLOPs, this is the least that it can be
            seconds = sum(each.seconds * (1 - 1 / each.blocks) for each in unsure)
            factor = 1 / (1 + seconds * whole.flops_per_second / (whole.model_flops or 1))
            taken, other, option, effect = "evaluation", "rollouts", "work", f"could fall to {factor:.2f}"
        if abs(factor - 1) > _NOTABLE_SHIFT:
            self._core.problems.warn(
                f"the passes without a gradient between steps were taken to be {taken}. If they are {other}, "
                f'pass no_grad="{option}": MFU {effect} times what it is now.',
                key="no_grad",
            )


def tensors_given(seen: Pass) -> Iterator[Tensor]:
    for each in (*seen.args, *seen.kwargs.values()):
        for item in each.values() if type(each) is dict else each if type(each) is tuple else (each,):
            if isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
                yield item
