"""All that an adapter may ask of a meter. `open_core` gives a live one, or a null one if the meter is off."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.loop_state import LoopState
from mfu_meter.core.pipelines import Pipelines
from mfu_meter.core.rollouts.rollouts import Rollouts
from mfu_meter.flops.models import Models
from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides
from mfu_meter.report.job import Job
from mfu_meter.snapshot import Details
from mfu_meter.timing.step import TRAIN


class Core(Protocol):
    """Steps and phases are for the training thread, and never wait. The rest is for any thread.

    No method raises anything of its own, except under the option `strict`.
    """

    loop: LoopState  # to read, never to write
    models: Models
    problems: Problems  # where an adapter reports its own failures
    closing: Cleanup  # what an adapter has installed, undone first as the core closes
    # Whether this core can see no more steps, and may be closed. It is given the models of one that is opening.
    is_left_over: Callable[[list[nn.Module]], bool]

    @property
    def is_open(self) -> bool: ...

    @property
    def port(self) -> int | None: ...

    def begin_step(self, batch: Any, overrides: Overrides = NO_OVERRIDES, kind: str = TRAIN) -> bool:
        """Whether a step was opened. If so, `end_step` or `abandon_step` must follow."""

    def add_call(self, batch: Any, *, is_new_batch: bool, is_own: bool = False) -> None:
        """The open step's work depends on these shapes too.

        A new batch adds its samples and tokens to the step's. With `is_own`, they replace them.
        """

    def end_step(self) -> None: ...

    def abandon_step(self, *, was_eval: bool = False) -> None:
        """The open step will not end. Its time is `other`, or `eval` if it has turned out to be that."""

    def enter(self, phase: str) -> bool:
        """Whether the phase was opened. If so, `leave` must follow."""

    def leave(self, phase: str, has_raised: bool = False) -> None:
        """A `checkpoint` that has raised is not counted as saved."""

    def begin_rollout(self) -> bool:
        """Whether a rollout was opened, inside a step or outside any. If so, `end_rollout` must follow."""

    def end_rollout(self) -> None: ...

    def expect_training(self) -> None:
        """Otherwise, until the first backward pass, each outermost call in a rollout stands for a step."""

    def expect_steps(self, total: int, done: int | None = None) -> None:
        """The whole run's optimizer steps, for the time and money left. The option `total_steps` overrides it.

        `done` is how many a Trainer has taken by now, between steps. Without it, the meter's own state says.
        Once it has reached `total`, it is final.
        """

    def watch_passes(self) -> None:
        """Watch the passes outside steps, if the option `no_grad` says what they are."""

    def recent(self) -> dict[str, float]:
        """The figures for a progress bar or an experiment tracker. It is quick, and never waits for the device."""

    def details(self) -> Details: ...

    def job(self) -> Job | None:
        """What a report describes: this rank, and on rank 0 the others that are in the run's folder."""

    def report(self) -> str: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, data: object) -> None: ...

    def start_over(self) -> None:
        """Training goes back to where this core found it, so the steps so far are `lost`. It is no restart."""

    def close(self, failed: bool | None = None) -> None:
        """None leaves it to the core to judge how the run ended, from where the caller is."""

    def close_after(self, error: BaseException | None) -> None:
        """The run has ended by this exception, or by none."""


class InferringCore(Core, Protocol):
    """What more it takes to infer steps from hooks, where a step's end is known only afterwards."""

    rollouts: Rollouts
    pipelines: Pipelines

    @property
    def step_seconds(self) -> float:
        """Roughly, on the host's clock. It is infinite until a step has been seen."""

    @property
    def awaits_save(self) -> bool:
        """Whether the meter's state was taken since the last step, and has not been seen to be saved."""

    @property
    def gap_flops(self) -> float:
        """Of the matmuls that usually run between two steps, outside any module's call."""

    def now(self) -> float: ...

    def move_here(self) -> None:
        """The calling thread is the training thread from now on."""

    def split_every_step(self) -> None:
        """Mark each backward pass and update from the next step on. Only then can a step's end be dated back."""

    def switch(self, phase: str) -> None:
        """Replace the open phase."""

    def fingerprint(self) -> int:
        """The open step's, so far."""

    def add_to_fingerprint(self, tag: int) -> None:
        """For something in the open step that changes its work, and that autograd's nodes do not show."""

    def end_step_earlier(self, fingerprint: int | None, *, is_followed_at_once: bool) -> None:
        """The open step ended with its last backward pass. If that was on another thread, give its fingerprint.

        `is_followed_at_once`: by the next step.
        """

    def doubt(self, sentence: str) -> None:
        """Mark the run's count as inexact, for this reason."""

    def add_missed(self, flops: float | None) -> None:
        """So much work may have been left out, or for None a step's. Enough of that makes the count inexact."""

    def confirm(self) -> None:
        """A tentative core has a run, so it opens its folder and its ways out.

        It does so by itself at its first step, if it expects training or meters inference.
        """

    def start_exporting(self) -> None:
        """For a tentative core that will most likely have a run, so that its start-up can be watched."""

    def give_up_port(self) -> None:
        """A tentative core stops exporting until it is confirmed, since a worker may be the one that trains."""

    def skip_summary(self) -> None: ...
