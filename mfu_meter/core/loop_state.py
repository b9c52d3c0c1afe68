"""Where the training loop is now: on which thread, in which phase, and whether inside a step."""

from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from mfu_meter.base.threads import frames_by_thread
from mfu_meter.timing.phases import CALL, IN_STEP, OTHER
from mfu_meter.torch_glue.patches import Shared
from mfu_meter.torch_glue.private import in_backward

open_loops = Shared(lambda until: None)  # of all the meters in this process


@dataclass(slots=True)
class LoopState:
    """The core writes it, on the training thread. Adapters and other threads only read it.

    Exactly one phase is open, and closing it goes back to the last of `outer_phases`. While `in_step` is true, one
    of these phases is a part of a step.
    """

    thread: int | None = None  # the training thread; None when the meter is closed or off
    phase: str = OTHER
    outer_phases: list[str] = field(default_factory=list)
    in_step: bool = False
    steps_begun: int = 0
    last_step_at: float | None = None  # when one last ended, on the host's monotonic clock
    last_checkpoint_at: float | None = None
    unmarked_fetches: int = 0  # in evaluation, whose time is not split
    has_updated: bool = False  # since the latest step began
    last_update_step: int = 0  # the step that the latest update was in, or followed
    last_backward_step: int = -1  # the latest that had a backward pass on a device
    steps_per_update: int = 1  # going by the last two
    trains: bool = False  # the job is known to, so a rollout's calls are no steps
    in_schedule: bool = False  # a pipeline's, which says itself where forward and backward are
    in_capture: bool = False  # of a CUDA graph, so what the training thread launches does not run
    captured_steps: list[Any] = field(
        default_factory=list
    )  # the batch and overrides of each that began in it
    awaits_backward: bool = False  # the training thread is waiting for a backward pass

    def is_training_thread(self) -> bool:
        """Or the thread on which autograd runs a device's backward pass, while the training thread waits for it."""
        return get_ident() == self.thread or bool(self.awaits_backward and self.thread and in_backward())

    def has_thread_to_itself(self) -> bool:
        """As `is_training_thread`, unless another meter has a step or a call open on that thread."""
        return self.is_training_thread() and not any(
            each is not self and each.thread == self.thread and (each.in_step or each.phase is CALL)
            for each in open_loops.users
        )

    def has_lost_its_thread(self) -> bool:
        """Whether the training thread has ended."""
        return self.thread not in (None, get_ident()) and self.thread not in frames_by_thread()

    def is_free(self) -> bool:
        """Whether the calling thread may end the open step, or begin one."""
        return get_ident() == self.thread or not self.in_step or self.has_lost_its_thread()

    def open_phase(self, phase: str) -> None:
        """With no call between the two changes, where Ctrl-C could come and leave the outer phase open twice."""
        self.outer_phases, self.phase = [*self.outer_phases, self.phase], phase

    def close_phase(self, phase: str) -> None:
        outer = self.outer_phases
        if self.phase == phase and outer:
            self.phase = outer.pop()
        elif phase in outer[1:]:  # closed out of order
            del outer[max(index for index, name in enumerate(outer) if name == phase)]

    def close_step_phase(self) -> None:
        """Wherever it is: under a phase that is still open, or half opened when an interrupt came."""
        phases = [each for each in (*self.outer_phases, self.phase) if each not in IN_STEP]
        *self.outer_phases, self.phase = phases or [OTHER]
