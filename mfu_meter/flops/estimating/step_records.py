"""Turns counts into step records: on which device they ran, against what peak, and how far to trust them."""

from __future__ import annotations

from dataclasses import replace

import torch

from mfu_meter.base.problems import Problems
from mfu_meter.base.work import Work, blend
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.estimating.models import Models
from mfu_meter.hardware.peak import Peaks
from mfu_meter.hardware.precision import precision_of
from mfu_meter.options import Options
from mfu_meter.timing.step import Step

_MOST_NAMES = 50
_SEVERAL_DEVICES = "the work is spread over several devices, and what runs in other threads is not seen."


class StepRecords:
    def __init__(self, models: Models, options: Options, problems: Problems) -> None:
        self.peaks = Peaks(options.peak_flops, options.precision, problems)
        self.uncounted: tuple[str, ...] = ()
        self.doubts: tuple[str, ...] = ()
        self.batch_replicas = options.batch_replicas or 1
        self.is_blind = False
        self.has_given = self.has_inferred = False  # where the FLOPs of any step came from
        self._models = models
        self._options = options
        self._problems = problems
        self._mix = Work({})  # the first count, whose precisions given FLOPs are taken to share
        self._last_peaks: tuple[float | None, float | None] = (None, None)

    def take_in(self, count: Count, batch_device: torch.device | None, *, flops_are_given: bool) -> None:
        replicas = self._models.data_parallel_devices()
        self.is_blind = bool(replicas)
        self.batch_replicas = self._options.batch_replicas or max(self.batch_replicas, count.batch_replicas)
        weight = self._models.largest_parameter()
        device = weight.device if weight is not None else batch_device or torch.device("cpu")
        if replicas or count.devices or self.peaks.device_info is None:
            self.peaks.use(replicas or count.devices or {device})
        if not self._mix.flops:
            self._mix = count.work if count.work.flops else Work({_likely_precision(weight, device): 1})
        if not flops_are_given:
            self._own_up(count)

    def doubt(self, sentence: str) -> None:
        if sentence not in self.doubts:
            self.doubts += (sentence,)
            self._problems.warn(sentence)

    def given(self, flops: float) -> Work:
        return blend([(flops / self._mix.flops, self._mix)]) if self._mix.flops else Work({})

    def record(self, work: Work | None, exact: bool, samples: float | None, tokens: float | None) -> Step:
        step = Step(samples=self._share(samples), tokens=self._share(tokens))
        if work is None:
            return step
        mix = work.flops_by_precision
        if mix:  # a step that multiplied nothing still used up the device's time
            peak = self.peaks.of_mix(mix)
            self._last_peaks = peak, peak and self.peaks.of_half_precision(mix)
        return replace(
            step,
            flops=work.flops,
            work=work,
            peak_flops=self._last_peaks[0],
            bf16_peak_flops=self._last_peaks[1],
            exact=exact,
        )

    def _share(self, amount: float | None) -> float | None:
        return amount if amount is None or self.batch_replicas == 1 else amount / self.batch_replicas

    def _own_up(self, count: Count) -> None:
        if new := sorted(count.uncounted.difference(self.uncounted))[: _MOST_NAMES - len(self.uncounted)]:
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


def _likely_precision(weight: torch.Tensor | None, device: torch.device) -> str:
    """For a step in which no op was seen."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return precision_of(torch.get_autocast_dtype(device.type), device, "matmul")
    return precision_of(torch.float32 if weight is None else weight.dtype, device, "matmul")
