"""The figures that `compare` reads from a JSON report. A run's folder takes the same way, through its report."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from mfu_meter.base.breakdown import ModuleRow
from mfu_meter.base.versioned_json import Format, Signed
from mfu_meter.report.as_json import FORMAT, figures_data
from mfu_meter.report.job import Job
from mfu_meter.timing.step import TRAIN
from mfu_meter.timing.sums import ratio


@dataclass(frozen=True)
class SavedKind:
    calls: int
    tokens: float | None
    mfu: float | None
    mbu: float | None
    seconds: float


@dataclass(frozen=True)
class SavedPart:
    cause: str
    share: Signed


@dataclass(frozen=True)
class SavedReport:
    """The fields with defaults are those that the first release's reports lack."""

    run: str
    status: str
    world_size: int
    device: str | None
    precision: str | None
    attention: str
    steps: int | None
    samples: float | None
    tokens: float | None
    model_flops: float | None
    flops_exact: bool
    flops_per_second: float | None
    tokens_per_second: float | None
    mfu: float | None
    compute_mfu: float | None
    bf16_mfu: float | None
    hfu: float | None
    goodput: float | None
    effective_mfu: float | None
    cost_per_million_tokens: float | None
    cost_per_exaflop: float | None
    waterfall: tuple[SavedPart, ...]
    model: str | None = None
    reporting_ranks: int | None = None
    flops_are_given: bool = False
    step_seconds: float | None = None
    speed_error: float | None = None
    samples_per_second: float | None = None
    unpadded_tokens: float | None = None
    padding_share: float | None = None
    ceiling_mfu: float | None = None
    mbu: float | None = None
    pipeline_bubble: float | None = None
    cost_per_million_generated_tokens: float | None = None
    module_rows: tuple[ModuleRow, ...] = ()
    by_kind: dict[str, SavedKind] = field(default_factory=dict)
    tokens_per_second_by_kind: dict[str, float | None] = field(default_factory=dict)

    @property
    def unpadded_share(self) -> float:
        """Of its work. A run that showed no masks is taken to have no padding."""
        return 1 - self.padding_share if self.padding_share else self._real_share_of_tokens

    @property
    def _real_share_of_tokens(self) -> float:
        return ratio(self.unpadded_tokens or 0, self.tokens or 0) or 1

    @property
    def real_tokens_per_second(self) -> float | None:
        return self.tokens_per_second and self.tokens_per_second * self._real_share_of_tokens

    @property
    def has_rollouts(self) -> bool:
        return any(name != TRAIN for name in self.by_kind)

    def kind(self, name: str) -> SavedKind:
        return self.by_kind.get(name) or SavedKind(0, None, None, None, 0)

    def share_of_kind(self, name: str) -> float:
        """Of wall time."""
        whole = sum(each.seconds for each in self.by_kind.values())
        return (self.goodput or 0) * (ratio(self.kind(name).seconds, whole) or 0)


_FORMAT = Format(FORMAT, SavedReport)


def saved_report(text: bytes) -> SavedReport:
    """Raises `Unreadable`."""
    return _FORMAT.decode(text)


def report_of(job: Job) -> SavedReport:
    return saved_report(json.dumps(figures_data(job)).encode())
