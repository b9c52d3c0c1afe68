"""What a run leaves for its next attempt: its state in a checkpoint, and its ledger in the run's folder."""

from dataclasses import dataclass, field

from mfu_meter.goodput.totals import Progress, Totals
from mfu_meter.timing.history import Block


@dataclass(frozen=True)
class State:
    run: str
    run_id: str  # the launch of the run's first attempt
    launch: str
    saved_at: float  # seconds since the epoch
    totals: Totals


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
