"""What a run leaves for its next attempt: its state in a checkpoint, and its ledger in the run's folder."""

from dataclasses import dataclass, field

from mfu_meter.base.hangs import Hang
from mfu_meter.goodput.points import Point
from mfu_meter.goodput.status import ENDED
from mfu_meter.goodput.totals import Progress, Totals
from mfu_meter.timing.history import Block


@dataclass(frozen=True)
class Identity:
    """Digests of what a launch runs, by which a later one knows its run where no checkpoint says."""

    script: str  # its name, and the task of a Slurm array
    command: str
    job: str | None = None  # Slurm's
    model: str | None = None  # the shapes of its weights

    def is_same_training(self, other: "Identity") -> bool:
        is_same_model = self.model == other.model or None in (self.model, other.model)
        return (self.script == other.script and is_same_model) or (
            self.job is not None and self.job == other.job
        )


@dataclass(frozen=True)
class State:
    run: str
    run_id: str  # the launch of the run's first attempt
    launch: str
    saved_at: float  # seconds since the epoch
    totals: Totals
    rank: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Ledger(State):
    finished: bool = False
    # The totals before this launch, for the other ranks to adopt. None until rank 0 knows what it resumes.
    before_launch: Totals | None = None
    # The progress at the last checkpoint, if checkpoints carry no meter state to say so themselves.
    at_last_checkpoint: Progress | None = None
    history: list[Block] = field(default_factory=list)
    # Digests of the Slurm job or Hydra sweep that the run is part of, and of which of its programs it is.
    series: str | None = None
    program: str | None = None
    ending: str | None = None  # its status, if it closed and did not finish
    identity: Identity | None = None
    points: tuple[Point, ...] = ()  # the oldest first, and the last is the ledger's own moment
    hang: Hang | None = None  # the latest of the launches before this one

    @property
    def is_over(self) -> bool:
        """As far as is known. Then only a checkpoint that was loaded continues it."""
        return self.finished or self.ending == ENDED
