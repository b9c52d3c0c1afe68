"""How long the rest of a run will take, at the pace that this process has kept."""

from dataclasses import dataclass

from mfu_meter.goodput.totals import Spend
from mfu_meter.timing import phases
from mfu_meter.timing.reading import Reading


@dataclass(frozen=True)
class Forecast:
    """Steps are optimizer steps, of the whole run."""

    total_steps: int
    done_steps: int | None = None  # None if an earlier attempt's files do not say
    seconds_per_step: float | None = None

    def left(self, devices: int, price_per_hour: float | None) -> Spend | None:
        """None too for a run that is past its total, which was wrong then."""
        if self.done_steps == self.total_steps:
            return Spend()
        if self.done_steps is None or self.seconds_per_step is None or self.done_steps > self.total_steps:
            return None
        seconds = (self.total_steps - self.done_steps) * self.seconds_per_step
        return Spend(seconds, seconds * devices).at(price_per_hour or 0)


def is_pause(phase: str) -> bool:
    """Whether it is `eval`, `checkpoint` or a user's own phase. Those are no train time, but do come again."""
    is_users = phase not in phases.OF_A_RUN and phase not in phases.RESERVED
    return is_users or phase in (phases.EVAL, phases.CHECKPOINT, phases.AFTER_EVAL, phases.SHUTDOWN)


def pause_seconds(reading: Reading) -> float:
    return sum(seconds for phase, seconds in reading.seconds.items() if is_pause(phase))


def seconds_per_optimizer_step(reading: Reading, accumulation: int, earlier_pauses: float) -> float | None:
    """Timed steps set the pace, so start-up, compiling and counting are not taken to come again.

    `accumulation` is the steps between the last two updates, and `earlier_pauses` the seconds before the first step.
    """
    sums = reading.sums
    if not (sums.optimizer_steps and sums.timed_steps):
        return None
    # Where it has been steady, the steps that still wait for their update must not raise the mean.
    is_steady = sums.steps // accumulation == sums.optimizer_steps
    steps_per_update = accumulation if is_steady else sums.steps / sums.optimizer_steps
    pauses = max(pause_seconds(reading) - earlier_pauses, 0)
    return steps_per_update * (sums.timed_seconds / sums.timed_steps + pauses / sums.steps)
