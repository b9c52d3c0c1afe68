"""The frozen record that a timeline gives of itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mfu_meter.base.pipeline import Pipeline
from mfu_meter.timing.history import WINDOW_SECONDS, Block
from mfu_meter.timing.phases import DATA_WAIT
from mfu_meter.timing.step import ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.sums import Sums, ratio

_OVERDUE = 5  # times the mean step
_HANG_SECONDS = 300  # in which no phase has advanced
_LONGEST_PAUSE_SECONDS = 3600  # of evaluation, a checkpoint, or one of the first rollouts' waits


@dataclass(frozen=True)
class Reading:
    """One process's time and work so far."""

    # By phase. They add up to the process's wall time.
    seconds: dict[str, float] = field(default_factory=dict)
    pending_seconds: float = 0  # the part of `other` that may yet turn out to be something else
    held_seconds: float = 0  # the part of `eval` that may yet turn out to be a rollout
    sums: Sums = field(default_factory=Sums)
    # These add up to `sums`, but for the calls that stand for steps in a job that never trains.
    by_kind: dict[str, Sums] = field(default_factory=dict)
    recent: Sums = field(default_factory=Sums)
    flops_by_precision: dict[str, float] = field(default_factory=dict)
    steps_by_bucket: list[int] = field(default_factory=list)
    bucketed_seconds: float = 0
    checkpoints: int = 0
    recompiles: int = 0  # steps after the first that compiled
    recompile_seconds: float = 0
    finished_compile_seconds: float = 0  # without a compile that is under way
    blocks: list[Block] = field(default_factory=list)
    seconds_since_blocks: dict[str, float] = field(default_factory=dict)  # by phase
    unpadded_share: float | None = None  # of the steps' tokens
    pipeline: Pipeline | None = None
    open_seconds: dict[str, float] = field(
        default_factory=dict
    )  # of a long fetch or a hang, and not yet final
    overdue_seconds: float = 0  # since the next step should have ended

    @property
    def rollouts(self) -> int:
        return self.by_kind[ROLLOUT_WAIT].calls if ROLLOUT_WAIT in self.by_kind else 0

    @property
    def recent_share(self) -> float:
        """Of the last seconds, those that `recent` stands for. In the rest, no work has ended."""
        return max(1 - self.overdue_seconds / WINDOW_SECONDS, 0)

    @property
    def recent_mfu(self) -> float | None:
        return self.recent.mfu and self.recent.mfu * self.recent_share

    @property
    def mean_step_seconds(self) -> float:
        return self.bucketed_seconds / max(sum(self.steps_by_bucket), 1)

    def is_stalled(self, step_age: float) -> bool:
        """After so many seconds with no step or call, however busy. The alert `TrainingStalled` has the same limits."""
        allowed = _OVERDUE * self.mean_step_seconds
        if (waits := self.by_kind.get(ROLLOUT_WAIT)) is not None:
            mean_wait = waits.timed_step_seconds / max(waits.calls, 1)
            allowed = max(allowed, 3 * mean_wait, _LONGEST_PAUSE_SECONDS if waits.calls < 3 else 0)
        return step_age > allowed and (
            self.pending_seconds + sum(self.open_seconds.values()) > _HANG_SECONDS
            or step_age > _LONGEST_PAUSE_SECONDS
        )

    @property
    def unpadded_tokens(self) -> float | None:
        tokens, share = self.sums.tokens, self.unpadded_share
        return None if tokens is None or share is None else round(tokens * share, 3)

    @property
    def busy_seconds(self) -> float | None:
        """Of the mean training step: its forward, backward and update."""
        sums = self.by_kind.get(TRAIN, self.sums)
        return ratio(sum(sums.part_seconds.values()), sums.split_steps)

    @property
    def pipeline_bubble(self) -> float | None:
        """As far as this rank can tell. A later stage ends its step early, and may wait for the others outside it."""
        sums, busy = self.by_kind.get(TRAIN, self.sums), self.busy_seconds
        if self.pipeline is None or busy is None or not any(self.pipeline.stage_seconds):
            return None
        step_seconds = sums.split_seconds / sums.split_steps
        if not self.pipeline.has_first_stage:
            between = (sums.timed_seconds - sums.timed_step_seconds) / sums.timed_steps
            step_seconds += max(between - self.seconds.get(DATA_WAIT, 0) / max(sums.steps - 1, 1), 0)
        return max(1 - busy / step_seconds, 0)


def has_bytes_of_each_kind(by_kind: Iterable[Sums]) -> bool:
    """Given FLOPs come without bytes, and the other kinds' ceiling and MBU must not pass for the whole job's."""
    known = {bool(sums.bytes_moved) for sums in by_kind if sums.model_flops}
    return len(known) < 2
