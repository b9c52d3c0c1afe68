"""Turns work into step records: on which device it ran, against what peak, and how far it can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from mfu_meter.base.problems import Problems
from mfu_meter.base.work import Traffic, Work, blend, total
from mfu_meter.flops.batch_share import BatchShare
from mfu_meter.flops.batches import Signature
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.models import Models
from mfu_meter.flops.roofline import OpCost
from mfu_meter.hardware.bandwidth import Bandwidth, bandwidth_of
from mfu_meter.hardware.peak import Peaks
from mfu_meter.hardware.precision import precision_of
from mfu_meter.options import Options
from mfu_meter.timing.step import Step
from mfu_meter.torch_glue import private

_MOST_UNCOUNTED_OPS = 50  # their names go into every rank's file
_SEVERAL_DEVICES = "the work is spread over several devices, and what runs in other threads is not seen."
_UNSEEN_GRAPH = (
    "a CUDA graph is replayed whose capture the meter did not see, so its FLOPs are unknown and there is no MFU. "
    "Open the meter before the graph is captured, or give the FLOPs of each step to Meter."
)


@dataclass(frozen=True, slots=True)
class Replay:
    """One replay of a CUDA graph in a step. Those of one capture are equal."""

    tag: int
    count: Count | None = field(compare=False)  # None if the capture was not seen
    has_backward: bool = field(default=False, compare=False)


CAPTURING = Replay(0, Count())  # stands for a capture in a step, which runs nothing


class SeenStep(NamedTuple):
    """All that can be read off a step without counting it."""

    number: int
    kind: str
    signature: Signature
    fingerprint: int
    samples: float | None
    tokens: float | None
    given_flops: float | None
    replays: tuple[Replay, ...] = ()

    @property
    def replayed_work(self) -> Work:
        return total(each.count.work for each in self.replays if each.count is not None)


class StepRecords:
    """One for a meter, shared by all kinds of step. The training thread writes it, and any thread may read it."""

    def __init__(self, models: Models, options: Options, problems: Problems) -> None:
        self.peaks = Peaks(options.peak_flops, options.precision, problems)
        self.bandwidth: Bandwidth | None = None
        self.assumes_fusion = self.repeats_forward = False
        self.has_functional_collectives = False
        self.uncounted: tuple[str, ...] = ()
        self.doubts: tuple[str, ...] = ()
        # `nn.DataParallel` runs replicas in threads that the counter cannot see.
        self.is_data_parallel = False
        self.has_unseen_graph = False  # a CUDA graph whose capture was not counted
        self._models = models
        self._problems = problems
        self._given_bandwidth = options.memory_bandwidth
        self.share = BatchShare(options.batch_replicas, options.sequence_shards)
        self._checked_flops = self._masked_out_flops = 0.0  # of the counts that read masks
        self._has_given = self._has_inferred = False  # where the FLOPs of any step came from
        self._first_work = Work()  # given FLOPs are taken to share its precisions
        self._peak_flops: float | None = None
        self._bf16_peak_flops: float | None = None
        self._peaks_are_for: tuple[str, ...] = ()  # the one precision of the work that those two are of

    @property
    def flops_are_given(self) -> bool:
        """For every step."""
        return self._has_given and not self._has_inferred

    @property
    def are_blind(self) -> bool:
        """The main work cannot be seen, so the FLOPs of the rest would mislead."""
        return self.is_data_parallel or self.has_unseen_graph

    def note_unseen_graph(self) -> None:
        self.has_unseen_graph = True
        self.doubt(_UNSEEN_GRAPH)

    @property
    def masked_out_share(self) -> float | None:
        """Of the steps' model FLOPs: what `attention="masked"` would leave out."""
        return self._masked_out_flops / self._checked_flops if self._checked_flops else None

    def add_masked_out(self, count: Count) -> None:
        self._checked_flops += count.work.flops
        self._masked_out_flops += count.masked_out_flops

    def add_count(self, count: Count, batch_device: torch.device | None, *, flops_are_given: bool) -> None:
        first = self.add_devices(count, batch_device)
        self._first_work = self._first_work if self._first_work.flops else first
        self.repeats_forward |= count.repeats_forward
        if not flops_are_given:
            self.add_findings(count)

    def add_devices(self, count: Count, batch_device: torch.device | None) -> Work:
        """Returns work in the count's precisions, or in the likeliest if it saw none."""
        replicas = self._models.data_parallel_devices()
        self.is_data_parallel = bool(replicas)
        self.share.detected_replicas = max(self.share.detected_replicas, count.batch_replicas)
        weight = self._models.largest_parameter()
        device = weight.device if weight is not None else batch_device or torch.device("cpu")
        if replicas or count.devices or self.peaks.device_info is None:
            self.peaks.set_devices(replicas or count.devices or {device})
        self.has_functional_collectives |= any(map(private.is_functional_collective, count.op_names))
        self._peaks_are_for = ()
        return count.work if count.work.flops else Work({_likely_precision(weight, device): 1})

    def add_findings(self, count: Count) -> None:
        """Whatever it has found that makes it less than exact."""
        self.assumes_fusion |= count.assumes_fusion
        if new := sorted(count.uncounted.difference(self.uncounted))[
            : _MOST_UNCOUNTED_OPS - len(self.uncounted)
        ]:
            self.uncounted = tuple(sorted((*self.uncounted, *new)))
            self._problems.warn(
                f"the FLOPs inside {', '.join(new)} cannot be seen, so the count may be low. Give a formula "
                "with mfu_meter.register_op (0 if there is no matmul inside; for a raw kernel, name its "
                "autograd.Function or module class), or pass flops_per_step."
            )
        for sentence in sorted(count.doubts):
            self.doubt(sentence)
        if self.peaks.several_devices and _SEVERAL_DEVICES not in self.doubts:
            self.doubts += (_SEVERAL_DEVICES,)  # the missing peak has had its warning

    def roofline(self, count: Count) -> tuple[list[tuple[OpCost, int]], dict[str, float], float | None]:
        """After `add_count`: the ops on the device, the peaks of their precisions, and its bytes per second."""
        devices, info = count.devices, self.peaks.device_info
        ops = [(op, times) for op, times in count.ops.items() if op.device in devices]
        precisions = {op.precision for op, _ in ops if op.precision}
        peaks = self.peaks.of_each(precisions, count.work.flops_by_precision)
        if peaks and info is not None:
            self.bandwidth = bandwidth_of(
                info, self._given_bandwidth, measure=self.peaks.source == "measured"
            )
        return ops, peaks, self.bandwidth and self.bandwidth.bytes_per_second

    def doubt(self, sentence: str) -> None:
        """Mark the run's count as inexact, for this reason."""
        if sentence not in self.doubts:
            self.doubts += (sentence,)
            self._problems.warn(sentence)

    def of_given_flops(self, step: SeenStep, flops: float) -> Step:
        self._has_given, first = True, self._first_work
        work = blend([(flops / first.flops, first)]) if first.flops else Work()
        return self._record(step, flops, work, None, exact=True)

    def of_work(self, step: SeenStep, work: Work, traffic: Traffic | None, *, exact: bool) -> Step:
        self._has_inferred = True
        return self._record(step, work.flops, work, traffic, exact=exact)

    def of_call(self, call: Call, work: Work, traffic: Traffic | None = None, *, exact: bool) -> Step:
        peak = self.peak_of(work)
        if self.are_blind:
            return Step(kind=call.kind, samples=call.samples, tokens=call.tokens, is_step=False)
        return Step(
            flops=work.flops,
            work=work,
            traffic=traffic,
            kind=call.kind,
            peak_flops=peak,
            bf16_peak_flops=self._bf16_peak_flops,
            exact=exact,
            samples=self.share.samples(call.samples),
            tokens=self.share.tokens(call.tokens),
            is_step=False,
            assumed_tokens=self.share.tokens(call.assumed_tokens) or 0,
        )

    def peak_of(self, work: Work) -> float | None:
        """Work that multiplies nothing still uses up the device's time, and is held against the last peak."""
        mix = work.flops_by_precision
        if mix and (precisions := tuple(mix)) != self._peaks_are_for:
            self._peak_flops = self.peaks.of_mix(mix)
            self._bf16_peak_flops = self._peak_flops and self.peaks.of_half_precision(mix)
            self._peaks_are_for = precisions if len(mix) == 1 else ()
        return self._peak_flops

    def of_unknown_work(self, step: SeenStep, *, was_counted: bool) -> Step:
        self._has_inferred = True
        # These three have warnings of their own.
        if was_counted and not (self.uncounted or self.has_unseen_graph or self.peaks.several_devices):
            self._problems.warn(
                "no matmul, convolution or attention was seen in a step, so there is no MFU. Run forward and "
                "backward inside the step and on its thread, or pass flops_per_step."
            )
        return Step(
            kind=step.kind, samples=self.share.samples(step.samples), tokens=self.share.tokens(step.tokens)
        )

    def with_batch(self, record: Step, samples: float | None, tokens: float | None) -> Step:
        """For a step that fetched one more batch."""
        samples, tokens = self.share.samples(samples), self.share.tokens(tokens)
        return replace(
            record,
            samples=record.samples if samples is None else (record.samples or 0) + samples,
            tokens=record.tokens if tokens is None else (record.tokens or 0) + tokens,
        )

    def _record(
        self, step: SeenStep, flops: float, work: Work, traffic: Traffic | None, *, exact: bool
    ) -> Step:
        self.peak_of(work)
        return Step(
            flops=flops,
            work=work,
            traffic=traffic,
            kind=step.kind,
            peak_flops=self._peak_flops,
            bf16_peak_flops=self._bf16_peak_flops,
            exact=exact,
            samples=self.share.samples(step.samples),
            tokens=self.share.tokens(step.tokens),
        )


def _likely_precision(weight: torch.Tensor | None, device: torch.device) -> str:
    """For a step in which no op was seen."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return precision_of(torch.get_autocast_dtype(device.type), device, "matmul")
    return precision_of(torch.float32 if weight is None else weight.dtype, device, "matmul")
