"""The frozen records through which everything outside the meter sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mfu_meter.base.breakdown import ModuleKey, ModuleRow, OptimizerKind, Profile, added
from mfu_meter.base.hangs import Activity, Hang, Stillness
from mfu_meter.goodput.forecast import Forecast
from mfu_meter.goodput.status import FAILED, FINISHED, HUNG, RUNNING
from mfu_meter.goodput.totals import Spend, Totals
from mfu_meter.hardware.telemetry import Telemetry
from mfu_meter.timing.history import Block
from mfu_meter.timing.reading import Reading, has_bytes_of_each_kind
from mfu_meter.timing.step import KINDS
from mfu_meter.timing.sums import NEGLIGIBLE_SHARE, Sums, ratio


@dataclass(frozen=True)
class Details:
    """All that a rank knows. Exporters and reports read it, and run folders store it. It is not public."""

    run: str
    launch: str = ""
    rank: int = 0
    world_size: int = 1
    hostname: str = ""
    reading: Reading = field(default_factory=Reading)
    totals: Totals = field(default_factory=Totals)
    history: list[Block] = field(default_factory=list)
    # In seconds since the epoch.
    taken_at: float = 0
    last_step_at: float | None = None
    last_checkpoint_at: float | None = None
    closed: bool = False
    finished: bool = False  # closed, at its end
    errors: int = 0
    device: str | None = None
    gpu_uuid: str = ""
    peak_source: str | None = None
    peaks_by_precision: dict[str, float] = field(default_factory=dict)
    precision: str | None = None
    attention: str = "full"
    counted_steps: int = 0
    flops_are_given: bool = False
    uncounted_ops: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    padding_share: float | None = None
    memory_bandwidth: float | None = None  # bytes per second
    bandwidth_source: str | None = None
    assumes_fusion: bool = False  # the bytes of a compiled region were taken as if it were perfectly fused
    recomputes_only_attention: bool = False  # as a fused kernel does in its backward
    ops_per_step: int | None = None  # in forward and backward, and without views
    optimizer: OptimizerKind | None = None
    modules: tuple[ModuleRow, ...] = ()
    sampled_steps: int = 0  # that the modules' times are from
    profile: Profile | None = None
    meter_seconds: float | None = None
    masked_out_share: float | None = None  # of the steps' FLOPs: what `attention="masked"` would leave out
    forecast: Forecast | None = None  # with a known number of steps
    telemetry: Telemetry | None = None  # from NVML
    counts: int | None = None  # of steps and calls, whether or not they were slowed
    error_flops: float | None = None  # by which the total is likely off; None with a blind spot
    ending: str | None = None  # its status, if it is closed and has not finished
    started_at: float | None = None  # of this attempt; None while the run's name may still change
    activity: Activity | None = None  # None once it is closed
    stillnesses: tuple[Stillness, ...] = ()  # the oldest first
    earlier_hang: Hang | None = None  # the latest of the run's earlier attempts
    cycles: str = ""  # a sample of its updates, packed
    model: str | None = None  # a digest of its weights' shapes
    has_counted_again: bool = False  # because the card did far more work than the count
    framework: str | None = None  # None for a plain loop
    weight_bytes: int | None = None
    replays_graphs: bool = False  # CUDA graphs, whose ops the host does not launch
    keeps_up_with_host: bool | None = (
        None  # its device ends most backward passes as soon as they are launched
    )

    @property
    def status(self) -> str:
        if self.closed:
            return FINISHED if self.finished else self.ending or FAILED
        age = self.taken_at - (self.last_step_at or self.taken_at)
        if still := self.stillness:
            return HUNG if still.is_hang else RUNNING
        is_idle = self.activity is not None and self.activity.is_idle
        return HUNG if self.reading.is_stalled(age) and not is_idle else RUNNING

    @property
    def stillness(self) -> Stillness | None:
        """The one that it is in."""
        return next((each for each in self.stillnesses if not each.is_over), None)

    @property
    def left(self) -> Spend | None:
        """What the rest of the run will take, on all its devices."""
        return self.forecast.left(self.world_size, self.totals.price_per_hour) if self.forecast else None

    @property
    def effective_mfu(self) -> float | None:
        return at_most_mfu(self.totals.effective_mfu, self.reading.sums, self.totals)

    @property
    def flops_exact(self) -> bool:
        sums = self.reading.sums
        if sums.model_flops is None or self.uncounted_ops or self.doubts:
            return False
        kinds = self.reading.by_kind.values() or [sums]
        is_complete = all(each.unknown_steps <= NEGLIGIBLE_SHARE * each.calls for each in kinds)
        return is_complete and sums.estimated_flops <= NEGLIGIBLE_SHARE * sums.model_flops

    @property
    def flops_error(self) -> float | None:
        sums = self.reading.sums
        if self.flops_exact:
            return 0
        is_whole = self.error_flops is not None and sums.unknown_steps <= NEGLIGIBLE_SHARE * sums.calls
        return ratio(self.error_flops or 0, sums.model_flops or 0) if is_whole else None


@dataclass(frozen=True)
class ModuleFigures:
    """A module's own part of one step, without its children's. What is unknown is None."""

    model_flops: float | None
    bytes_moved: float | None
    forward_seconds: float | None
    backward_seconds: float | None


@dataclass(frozen=True)
class KindFigures:
    """One kind of work's part of the phase `step`. Its MFU and MBU are over its own time. What is unknown is None."""

    calls: int
    seconds: float
    model_flops: float | None
    tokens: float | None
    mfu: float | None
    mbu: float | None


@dataclass(frozen=True)
class Snapshot:
    """One rank's figures at one moment. What is unknown is None. docs/api.md defines each."""

    run: str
    rank: int
    # All steps of this process.
    steps: int
    optimizer_steps: int
    samples: float | None
    tokens: float | None
    model_flops: float | None
    recomputed_flops: float | None
    # Its timed steps.
    flops_per_second: float | None
    tokens_per_second: float | None
    samples_per_second: float | None
    mfu: float | None
    compute_mfu: float | None
    bf16_mfu: float | None
    hfu: float | None
    recent_mfu: float | None
    # The whole run.
    goodput: float | None
    effective_mfu: float | None
    wall_seconds: float
    seconds: dict[str, float]
    restarts: int
    cost: float | None
    # Where the figures came from.
    device: str | None
    peak_flops: float | None
    peak_source: str | None
    flops_by_precision: dict[str, float]
    counted_steps: int
    flops_exact: bool
    flops_error: float | None
    uncounted_ops: tuple[str, ...]
    errors: int
    # Why MFU is what it is.
    bytes_moved: float | None
    ceiling_mfu: float | None
    mbu: float | None
    modules: dict[str, ModuleFigures]
    meter_seconds: float | None
    by_kind: dict[str, KindFigures]
    generated_tokens: float | None
    unpadded_tokens: float | None
    pipeline_bubble: float | None
    # What the card says.
    joules: float | None
    clock_ratio: float | None
    tensor_utilization: float | None


def at_most_mfu(effective_mfu: float | None, sums: Sums, totals: Totals) -> float | None:
    """Steps that were not timed are taken to have been no faster than the rest. An earlier attempt's may have been."""
    return (
        min(effective_mfu, sums.mfu) if effective_mfu and sums.mfu and not totals.restarts else effective_mfu
    )


def snapshot_of(details: Details) -> Snapshot:
    sums, totals, card = details.reading.sums, details.totals, details.telemetry or Telemetry()
    total, is_whole = totals.total, has_bytes_of_each_kind(details.reading.by_kind.values())
    return Snapshot(
        run=details.run,
        rank=details.rank,
        steps=sums.steps,
        optimizer_steps=sums.optimizer_steps,
        samples=_tidy(sums.samples) if sums.steps else 0,
        tokens=_tidy(sums.tokens),
        model_flops=_tidy(sums.model_flops) if sums.calls else 0,
        recomputed_flops=None if sums.calls and sums.model_flops is None else _tidy(sums.recomputed_flops),
        flops_per_second=sums.flops_per_second,
        tokens_per_second=sums.tokens_per_second,
        samples_per_second=sums.samples_per_second,
        mfu=sums.mfu,
        compute_mfu=sums.compute_mfu,
        bf16_mfu=sums.bf16_mfu,
        hfu=sums.hfu,
        recent_mfu=details.reading.recent_mfu,
        goodput=totals.goodput,
        effective_mfu=details.effective_mfu,
        wall_seconds=total.seconds,
        seconds={phase: float(spend.seconds) for phase, spend in totals.by_phase.items()},
        restarts=totals.restarts,
        cost=None if totals.price_per_hour is None else total.cost,
        device=details.device,
        peak_flops=sums.peak_flops,
        peak_source=details.peak_source if sums.peak_flops else None,
        flops_by_precision=dict(details.reading.flops_by_precision),
        counted_steps=details.counted_steps,
        flops_exact=details.flops_exact,
        flops_error=details.flops_error,
        uncounted_ops=details.uncounted_ops,
        errors=details.errors,
        bytes_moved=_tidy(sums.bytes_moved) if sums.calls else 0,
        ceiling_mfu=sums.ceiling_mfu if is_whole else None,
        mbu=sums.mbu if is_whole else None,
        modules=figures_by_name(details.modules),
        meter_seconds=details.meter_seconds,
        by_kind=figures_by_kind(details.reading.by_kind),
        generated_tokens=_tidy(sums.generated_tokens),
        unpadded_tokens=_tidy(details.reading.unpadded_tokens),
        pipeline_bubble=details.reading.pipeline_bubble,
        joules=card.joules,
        clock_ratio=card.clock_ratio,
        tensor_utilization=card.tensor_utilization,
    )


def figures_by_kind(by_kind: Mapping[str, Sums]) -> dict[str, KindFigures]:
    """Of the kinds that have occurred."""
    return {
        kind: KindFigures(
            sums.calls,
            float(sums.booked_seconds),
            _tidy(sums.model_flops),
            _tidy(sums.call_tokens),
            sums.compute_mfu,
            sums.compute_mbu,
        )
        for kind in KINDS
        if (sums := by_kind.get(kind)) and (sums.calls or sums.booked_seconds > 1e-9)
    }


def figures_by_name(rows: Sequence[ModuleRow]) -> dict[str, ModuleFigures]:
    """Rows that differ only in their kind are added up."""
    groups: dict[str, list[ModuleRow]] = {}
    for row in rows:
        groups.setdefault(row.name, []).append(row)
    totals = [added(ModuleKey(name, ""), group) for name, group in groups.items()]
    return {
        row.name: ModuleFigures(
            _tidy(row.model_flops), _tidy(row.bytes_moved), row.forward_seconds, row.backward_seconds
        )
        for row in totals
    }


def _tidy(amount: float | None) -> float | None:
    return int(amount) if amount is not None and amount == int(amount) else amount
