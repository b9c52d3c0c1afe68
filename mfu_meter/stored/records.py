"""Every stored field, under its name in the JSON. Nothing else in the package decides what a file holds.

Each record mirrors a class that the meter computes with, where the fields are explained. Those classes may change
freely, since convert.py translates. These may only gain a field with a default. Any other change needs a
migration in formats.py.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SpendRecord:
    seconds: float
    device_seconds: float
    cost: float


@dataclass(frozen=True)
class ProgressRecord:
    spend: SpendRecord
    ideal_seconds: float
    flops: float
    peakless_flops: float
    tokens: float
    generated_tokens: float = 0
    padding_tokens: float = 0
    optimizer_steps: float | None = None


@dataclass(frozen=True)
class TotalsRecord:
    spent: dict[str, SpendRecord]
    kept: ProgressRecord
    restarts: int
    checkpoints: int
    price_per_hour: float | None


@dataclass(frozen=True)
class BlockRecord:
    start: float
    end: float
    train_seconds: float
    flops: float
    ideal_seconds: float
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class PointRecord:
    kept: ProgressRecord
    weights: str | None
    updates: float | None
    schedule: float | None
    signs: str | None


@dataclass(frozen=True)
class IdentityRecord:
    script: str
    command: str
    job: str | None
    model: str | None


@dataclass(frozen=True)
class ActivityRecord:
    phase: str
    seconds: float
    collectives: int | None
    is_idle: bool


@dataclass(frozen=True)
class CollectiveRecord:
    group: str
    number: int
    name: str
    sizes: str


@dataclass(frozen=True)
class StillnessRecord:
    began_at: float
    seconds: float
    phase: str
    step: int
    stack: tuple[str, ...]
    own_line: str | None
    waits_for: str | None
    started: dict[str, int]
    unfinished: CollectiveRecord | None
    order: str
    is_overdue: bool
    is_hang: bool
    is_over: bool


@dataclass(frozen=True)
class RankGroupRecord:
    ranks: tuple[int, ...]
    phase: str
    stack: tuple[str, ...]
    own_line: str | None


@dataclass(frozen=True)
class HangRecord:
    seconds: float
    ongoing: bool
    ranks: tuple[int, ...]
    reason: str
    groups: tuple[RankGroupRecord, ...]


@dataclass(frozen=True)
class StateRecord:
    run: str
    run_id: str
    launch: str
    saved_at: float
    totals: TotalsRecord
    rank: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class LedgerRecord(StateRecord):
    finished: bool
    before_launch: TotalsRecord | None
    at_last_checkpoint: ProgressRecord | None
    history: list[BlockRecord]
    series: str | None = None
    program: str | None = None
    ending: str | None = None
    identity: IdentityRecord | None = None
    points: tuple[PointRecord, ...] = ()
    hang: HangRecord | None = None


@dataclass(frozen=True)
class SumsRecord:
    steps: int
    optimizer_steps: int
    samples: float | None
    tokens: float | None
    model_flops: float | None
    recomputed_flops: float
    checkpointed_flops: float
    estimated_flops: float
    ideal_seconds: float
    peakless_flops: float
    timed_steps: int
    timed_seconds: float
    timed_tokens: float
    known_flops: float
    known_seconds: float
    rated_flops: float
    rated_recomputed_flops: float
    rated_seconds: float
    rated_step_seconds: float
    rated_ideal_seconds: float
    capacity_flops: float
    bf16_ideal_seconds: float
    bf16_capacity_flops: float
    split_steps: int
    split_seconds: float
    forward_seconds: float
    backward_seconds: float
    optimizer_seconds: float
    timed_step_seconds: float = 0
    unknown_steps: int = 0
    bytes_moved: float | None = None
    total_floor_seconds: float = 0
    bounded_seconds: float = 0
    bounded_ideal_seconds: float = 0
    floor_seconds: float = 0
    memory_seconds: float = 0
    streaming_seconds: float = 0
    # Where `calls` is None, there were no rollouts, and these four follow from the steps' figures.
    calls: int | None = None
    call_tokens: float | None = None
    timed_calls: int = 0
    timed_call_tokens: float = 0
    booked_seconds: float = 0
    bounded_step_seconds: float = 0
    generated_tokens: float | None = None
    assumed_tokens: float = 0
    idle_slots: float = 0
    timed_samples: float | None = None


@dataclass(frozen=True)
class PipelineRecord:
    stages: tuple[int, ...]
    all_stages: int
    ranks: int
    microbatches: int
    stage_seconds: tuple[float, ...]


@dataclass(frozen=True)
class ReadingRecord:
    seconds: dict[str, float]
    unsettled_seconds: float
    sums: SumsRecord
    recent: SumsRecord
    flops_by_precision: dict[str, float]
    steps_by_bucket: list[int]
    bucketed_seconds: float
    checkpoints: int
    recompiles: int
    recompile_seconds: float
    settled_compile_seconds: float
    blocks: list[BlockRecord]
    by_kind: dict[str, SumsRecord] | None = None  # None where all of `sums` is training
    held_seconds: float = 0
    unpadded_share: float | None = None
    pipeline: PipelineRecord | None = None
    open_seconds: dict[str, float] | None = None
    overdue_seconds: float = 0
    seconds_since_blocks: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ModuleRecord:
    name: str
    kind: str
    model_flops: float | None
    bytes_moved: float | None
    floor_seconds: float | None
    forward_seconds: float | None
    backward_seconds: float | None
    is_compiled: bool
    is_loss: bool = False


@dataclass(frozen=True)
class OptimizerRecord:
    name: str
    can_fuse: bool
    table_share: float


@dataclass(frozen=True)
class ProfileRecord:
    total_seconds: float
    compute_seconds: float
    exposed_communication_seconds: float
    exposed_copy_seconds: float
    idle_seconds: float
    communication_seconds: float
    verdict: str
    kernel_seconds: dict[str, float]
    has_device: bool
    steps: int


@dataclass(frozen=True)
class ForecastRecord:
    total_steps: int
    done_steps: int | None
    seconds_per_step: float | None


@dataclass(frozen=True)
class TelemetryRecord:
    latest_utilization: float | None
    latest_throttle_reason: str | None
    memory_bytes: float | None
    peak_memory_bytes: float | None
    total_memory_bytes: float | None
    joules: float | None
    watts: float | None
    tokens: float
    generated_tokens: float
    token_joules: float | None
    samples: int
    utilization: float | None
    throttled_shares: dict[str, float]
    clock_loss: float
    clock_ratio: float | None = None
    tensor_utilization: float | None = None
    latest_clock_ratio: float | None = None
    latest_tensor_utilization: float | None = None


@dataclass(frozen=True)
class RankRecord:
    run: str
    launch: str
    rank: int
    world_size: int
    hostname: str
    reading: ReadingRecord
    totals: TotalsRecord
    history: list[BlockRecord]
    taken_at: float
    last_step_at: float | None
    last_checkpoint_at: float | None
    closed: bool
    finished: bool
    errors: int
    device: str | None
    gpu_uuid: str
    peak_source: str | None
    peaks_by_precision: dict[str, float]
    precision: str | None
    attention: str
    counted_steps: int
    flops_are_given: bool
    uncounted_ops: tuple[str, ...]
    doubts: tuple[str, ...]
    padding_share: float | None
    memory_bandwidth: float | None = None
    bandwidth_source: str | None = None
    assumes_fusion: bool = False
    recomputes_only_attention: bool = False
    ops_per_step: int | None = None
    optimizer: OptimizerRecord | None = None
    modules: tuple[ModuleRecord, ...] = ()
    sampled_steps: int = 0
    profile: ProfileRecord | None = None
    meter_seconds: float | None = None
    masked_out_share: float | None = None
    forecast: ForecastRecord | None = None
    telemetry: TelemetryRecord | None = None
    counts: int | None = None
    error_flops: float | None = None
    ending: str | None = None
    started_at: float | None = None
    activity: ActivityRecord | None = None
    stillnesses: tuple[StillnessRecord, ...] = ()
    earlier_hang: HangRecord | None = None
    cycles: str = ""
    model: str | None = None
    has_counted_again: bool = False
    framework: str | None = None
    weight_bytes: int | None = None
    replays_graphs: bool = False
    keeps_up_with_host: bool | None = None
