"""Turns work into records for the timeline: on which device it ran, against what peak, and what may be missing."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from mfu_meter.base.breakdown import UPDATE
from mfu_meter.base.problems import Problems
from mfu_meter.base.work import Traffic, Work, blend
from mfu_meter.flops.batch_share import BatchShare
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.estimating.cost_model import Cost
from mfu_meter.flops.models import Models
from mfu_meter.flops.roofline import OpCost, traffic_of
from mfu_meter.hardware.bandwidth import Bandwidth, bandwidth_of
from mfu_meter.hardware.peak import Peaks
from mfu_meter.hardware.precision import precision_of
from mfu_meter.options import Options
from mfu_meter.timing.marks import Correction
from mfu_meter.timing.step import Step
from mfu_meter.torch_glue import private

_MOST_UNCOUNTED_OPS = 50  # their names go into every rank's file
_CPU, _META = torch.device("cpu"), torch.device("meta")
_SEVERAL_DEVICES = "the work is spread over several devices, and what runs in other threads is not seen."
_UNSEEN_GRAPH = (
    "a CUDA graph is replayed whose capture the meter did not see, so its FLOPs are unknown and there is no MFU. "
    "Open the meter before the graph is captured, or give the FLOPs of each step to Meter."
)


class Records:
    """One for a meter, shared by all its series. The training thread writes it, and any thread may read it."""

    def __init__(
        self, models: Models, options: Options, problems: Problems, now: Callable[[], float]
    ) -> None:
        self.peaks = Peaks(options.peak_flops, options.precision, problems)
        self.share = BatchShare(options.batch_replicas, options.sequence_shards)
        self.models, self.attention, self.now = models, options.attention, now
        self.can_count = self.is_alone = True  # no other rank waits for this one
        self.bandwidth: Bandwidth | None = None
        self.assumes_fusion = self.repeats_forward = self.has_functional_collectives = False
        self.uncounted: tuple[str, ...] = ()
        self.doubts: tuple[str, ...] = ()  # why the count may be off by any amount
        self.caveats: tuple[str, ...] = ()  # why some of it is estimated
        self.is_data_parallel = False  # whose replicas run in threads that no counter sees
        self.replays_graphs = False
        self.has_unseen_graph = False  # a CUDA graph whose capture was not counted
        self.corrections: list[Correction] = []  # that have yet to be marked
        self.batch_device: torch.device | None = None  # for a step in which no op is seen
        self._problems, self._given_bandwidth = problems, options.memory_bandwidth
        self._devices: dict[Hashable, set[torch.device]] = {}  # by series
        self._work_series: set[Hashable] = set()
        self._checked_flops = self._masked_out_flops = 0.0  # of the counts that read masks
        self._has_given = self._has_inferred = False  # where the FLOPs of any step came from
        self._first_work = Work()  # given FLOPs are taken to share its precisions
        self._peak_flops: float | None = None
        self._bf16_peak_flops: float | None = None
        self._peaks_are_for: tuple[str, ...] = ()  # the one precision of the work that those two are of
        if name := private.moved(private.NEEDED_TO_COUNT):
            self.stop_counting(f"this torch has no {name}")

    @property
    def flops_are_given(self) -> bool:
        """For every step."""
        return self._has_given and not self._has_inferred

    @property
    def are_blind(self) -> bool:
        """The main work cannot be seen, so the FLOPs of the rest would mislead."""
        return self.is_data_parallel or self.has_unseen_graph

    @property
    def masked_out_share(self) -> float | None:
        """Of the steps' model FLOPs: what `attention="masked"` would leave out."""
        return self._masked_out_flops / self._checked_flops if self._checked_flops else None

    def stop_counting(self, cause: str) -> None:
        self.can_count = False
        self._problems.count(f"{cause}, so FLOPs are not counted. Pass flops_per_step.", key="counting")

    def note_unseen_graph(self) -> None:
        self.has_unseen_graph = True
        self.doubt(_UNSEEN_GRAPH)

    def doubt(self, sentence: str) -> None:
        """Mark the run's count as inexact, for this reason."""
        if sentence not in self.doubts:
            self.doubts += (sentence,)
            self._problems.warn(sentence)

    def add_masked_out(self, count: Count) -> None:
        self._checked_flops += count.work.flops
        self._masked_out_flops += count.masked_out_flops

    def add_devices(self, count: Count, series: Hashable) -> None:
        """A series that may be evaluation sets the device only if no other has."""
        self._keep_own(count)
        self.share.add_replicas(count.batch_replicas)
        if count.op_names or self._devices.get(series) != count.devices:
            self._devices[series] = count.devices
            self.has_functional_collectives |= any(map(private.is_functional_collective, count.op_names))
            self._set_devices(count.work)

    def add_findings(self, count: Count, series: Hashable) -> None:
        """Whatever it has found that makes it less than exact. The series is known to be work."""
        if series not in self._work_series:
            self._work_series.add(series)
            if self._devices.get(series):
                self._set_devices(count.work)
        self.assumes_fusion |= count.assumes_fusion
        self.repeats_forward |= count.repeats_forward
        room = _MOST_UNCOUNTED_OPS - len(self.uncounted)
        if new := sorted(count.uncounted.difference(self.uncounted))[:room]:
            self.uncounted = tuple(sorted((*self.uncounted, *new)))
            self._problems.warn(
                f"the FLOPs inside {', '.join(new)} cannot be seen, so the count may be low. Give a formula "
                "with mfu_meter.register_op (0 if there is no matmul inside; for a raw kernel, name its "
                "autograd.Function or module class), or pass flops_per_step."
            )
        for sentence in sorted(count.doubts):
            self.doubt(sentence)
        for sentence in sorted(count.caveats.difference(self.caveats)):
            self.caveats += (sentence,)
            self._problems.warn(sentence)
        if self.peaks.several_devices and _SEVERAL_DEVICES not in self.doubts:
            self.doubts += (_SEVERAL_DEVICES,)  # the missing peak has had its warning

    def roofline(self, count: Count) -> tuple[list[tuple[OpCost, int]], dict[str, float], float | None]:
        """The ops on the device, the peaks of their precisions, and its bytes per second."""
        devices, info = count.devices, self.peaks.device_info
        ops = [(op, times) for op, times in count.ops.items() if op.device in devices]
        peaks = self.peaks.of_each(
            {op.precision for op, _ in ops if op.precision}, count.work.flops_by_precision
        )
        if peaks and info is not None:
            self.bandwidth = bandwidth_of(
                info, self._given_bandwidth, measure=self.peaks.source == "measured"
            )
        return ops, peaks, self.bandwidth and self.bandwidth.bytes_per_second

    def cost_of(self, count: Count) -> Cost:
        self._keep_own(count)
        ops, peaks, bandwidth = self.roofline(count)
        matmuls = ((op, times) for op, times in ops if op.precision and op.module != UPDATE)
        return Cost(count.work, traffic_of(matmuls, peaks, bandwidth))

    def blank(self, kind: str, samples: float | None, tokens: float | None, *, updated: bool = False) -> Step:
        """A record with this rank's share of a batch, and no work yet."""
        return Step(
            kind=kind, samples=self.share.samples(samples), tokens=self.share.tokens(tokens), updated=updated
        )

    def filled(self, blank: Step, work: Work, traffic: Traffic | None) -> Step:
        self._has_inferred |= blank.is_step
        return blank if self.are_blind else self._with_work(blank, work.flops, work, traffic)

    def given(self, blank: Step, flops: float) -> Step:
        self._has_given, first = True, self._first_work
        return self._with_work(
            blank, flops, blend([(flops / first.flops, first)]) if first.flops else Work(), None
        )

    def unknown(self, blank: Step) -> Step:
        self._has_inferred = True
        # These have warnings of their own.
        if self.can_count and not (self.uncounted or self.has_unseen_graph or self.peaks.several_devices):
            self._problems.warn(
                "no matmul, convolution or attention was seen in a step, so there is no MFU. Run forward and "
                "backward inside the step and on its thread, or pass flops_per_step."
            )
        return blank

    def credit(self, kind: str, work: Work, series: Hashable, *, is_timed: bool = True) -> None:
        """Add work that earlier steps or calls of this series have turned out to have done. It may be negative."""
        if abs(work.flops) >= 1 and series in self._work_series and not self.are_blind:
            record = Step(
                work.flops, work, kind, self._peak_flops, self._bf16_peak_flops, is_step=False, calls=0
            )
            self.corrections.append(Correction(record, is_timed))

    def _keep_own(self, count: Count) -> None:
        """A pass on the meta device only works out shapes, and the host's work is not its accelerator's."""
        if _META in count.works and self.models.are_alive and not self.models.are_on_meta:
            del count.works[_META]
        has_accelerator = any(device != _CPU for each in self._devices.values() for device in each)
        if _CPU in count.works and has_accelerator and not self._is_on_host():
            del count.works[_CPU]

    def _is_on_host(self) -> bool:
        return (weight := self.models.largest_parameter()) is not None and weight.is_cpu

    def _set_devices(self, work: Work) -> None:
        replicas = self.models.data_parallel_devices()
        self.is_data_parallel = bool(replicas)
        weight = self.models.largest_parameter()
        device = weight.device if weight is not None else self.batch_device or _CPU
        of_work = [each for series, each in self._devices.items() if each and series in self._work_series]
        devices = set().union(*(of_work or self._devices.values()))
        if replicas or devices or self.peaks.device_info is None:
            self.peaks.set_devices(replicas or devices - {_CPU} or devices or {device})
        self._peaks_are_for = ()
        if not self._first_work.flops:
            self._first_work = work if work.flops else Work({_likely_precision(weight, device): 1})

    def _with_work(self, blank: Step, flops: float, work: Work, traffic: Traffic | None) -> Step:
        """Work that multiplies nothing still uses up the device's time, and is held against the last peak."""
        mix = work.flops_by_precision
        if mix and (precisions := tuple(mix)) != self._peaks_are_for:
            self._peak_flops = self.peaks.of_mix(mix)
            self._bf16_peak_flops = self._peak_flops and self.peaks.of_half_precision(mix)
            self._peaks_are_for = precisions if len(mix) == 1 else ()
        peak, bf16_peak = self._peak_flops, self._bf16_peak_flops
        return replace(
            blank, flops=flops, work=work, traffic=traffic, peak_flops=peak, bf16_peak_flops=bf16_peak
        )


def _likely_precision(weight: torch.Tensor | None, device: torch.device) -> str:
    """For a step in which no op was seen."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return precision_of(torch.get_autocast_dtype(device.type), device, "matmul")
    return precision_of(torch.float32 if weight is None else weight.dtype, device, "matmul")
