"""Joins a registry of the user's. All meters in one registry share a collector, so no series repeats."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import Metric

from mfu_meter.export.collector import Served
from mfu_meter.export.merging import Merged
from mfu_meter.export.scrapers import Scrapers, Sender

_ANY_SENDER = Sender("", "", 0)  # a collector is told nothing of who asks
_LOOK_SECONDS, _SENDING_SECONDS = 0.05, 0.25

# Every series that a meter may come to have, as in docs/metrics.md.
_NAMES = """
    bounded_floor_seconds_total bounded_ideal_seconds_total bounded_seconds_total
    bounded_streaming_seconds_total bytes_moved_total collectives_started effective_mfu_ratio
    end_timestamp_seconds errors_total exit_wait_seconds finished flops_exact flops_per_second
    generated_tokens_total goodput_ratio gpu_clock_ratio gpu_energy_joules_total gpu_memory_used_bytes
    gpu_tensor_utilization_ratio gpu_throttled
    gpu_utilization_ratio held_seconds info kind_ideal_seconds_total kind_seconds_total
    kind_streaming_seconds_total kind_tokens_total last_checkpoint_timestamp_seconds
    last_step_timestamp_seconds memory_bandwidth_bytes_per_second meter_seconds_total mfu_ratio
    model_flops_total optimizer_steps_total owner_info peak_flops_per_second phase_age_seconds
    phase_seconds_total pipeline_bubble_ratio recomputed_flops_total restarts rollouts_total run_cost
    run_device_seconds run_generated_tokens run_remaining_cost run_remaining_seconds run_seconds samples_total
    split_steps_total start_timestamp_seconds status step_duration_seconds_bucket step_duration_seconds_count
    step_duration_seconds_sum step_part_seconds_total steps_total timed_bf16_capacity_flops_total
    timed_bf16_ideal_seconds_total timed_capacity_flops_total timed_flops_total timed_ideal_seconds_total
    timed_recomputed_flops_total timed_seconds_total timed_step_seconds_total tokens_total
    unpadded_tokens_total waits_for_ranks
"""


class _Described(Merged[Served]):
    """`?name[]=` finds only the names that a registry was told at registration, when most series are absent."""

    def __init__(self) -> None:
        super().__init__()
        self.scrapers = Scrapers()
        self.awaited: tuple[float, float] | None = None  # when a run ended, and when that is given up

    def collect(self) -> Iterable[Metric]:
        began, families = time.monotonic(), super().collect()
        if threading.current_thread() is not threading.main_thread():  # so a server's, or one that pushes
            self.scrapers.note(_ANY_SENDER, began)
        return families

    def describe(self) -> Iterable[Metric]:
        return [Metric(f"mfu_meter_{name}", "", "unknown") for name in _NAMES.split()]


_joined: WeakKeyDictionary[CollectorRegistry, _Described] = WeakKeyDictionary()
_lock = threading.Lock()


def join(registry: CollectorRegistry, served: Served) -> None:
    """A closed meter's last figures stay until the next meter joins."""
    with _lock:
        if registry not in _joined:
            registry.register(merged := _Described())
            _joined[registry] = merged
        merged = _joined[registry]
        merged.members = [
            *(member for member in merged.members if not member.collector.details().closed),
            served,
        ]


def linger(registry: CollectorRegistry, seconds: float) -> None:
    """A run has ended. If the registry is read at least this often, the process's exit waits for the next time."""
    if (merged := _joined.get(registry)) and merged.scrapers.all_come_within(seconds):
        merged.awaited = time.monotonic(), time.monotonic() + seconds


def wait_for_last_scrapes() -> None:
    with suppress(KeyboardInterrupt):
        for merged in list(_joined.values()):
            if (awaited := merged.awaited) and merged.scrapers.awaited_until(*awaited) > time.monotonic():
                while merged.scrapers.awaited_until(*awaited) > time.monotonic():
                    time.sleep(_LOOK_SECONDS)
                time.sleep(_SENDING_SECONDS)
