"""The peak that a step's mix of precisions is held against, and where that peak came from."""

from collections.abc import Callable, Collection, Mapping

import torch

from mfu_meter.base.problems import Problems
from mfu_meter.hardware.devices import DeviceInfo, describe_device
from mfu_meter.hardware.measure import measured_peak
from mfu_meter.hardware.table import Card

# A precision with less than this share of a step's FLOPs is left out of the mix if its peak is not at hand. So a
# stray small matmul costs neither a measurement nor the whole MFU.
NEGLIGIBLE_PRECISION_SHARE = 0.01
_FIX = "Pass peak_flops=<FLOP/s>, or peak_flops='measure'."


class Peaks:
    """Holds the device that a meter's work runs on, and the source of its peaks.

    The training thread calls its methods, and any thread may read its attributes. While `source` is None there
    is no peak, and so no MFU.
    """

    def __init__(
        self, peak_flops: float | str | Mapping[str, float] | None, precision: str | None, problems: Problems
    ) -> None:
        self._given = peak_flops
        self._given_precision = precision
        self._problems = problems
        self._card: Card | None = None
        self.device_info: DeviceInfo | None = None
        self.source: str | None = None  # "user", "datasheet" or "measured"
        self.several_devices = False
        self.when_devices_set: Callable[[], object] = lambda: None

    @property
    def by_precision(self) -> dict[str, float]:
        """The peaks that are known without measuring: the datasheet's, and over them the user's."""
        return {
            **(self._card.peaks if self._card else {}),
            **(self._given if isinstance(self._given, Mapping) else {}),
        }

    def set_devices(self, devices: Collection[torch.device]) -> None:
        """Take note of where the work runs."""
        self.several_devices = len(devices) > 1
        device = min(devices, key=str)
        if self.device_info is None or self.device_info.device != device:
            self.device_info = describe_device(device)
            self._card = self.device_info.card
        if self.several_devices:
            self.source = None
            self._problems.warn(
                f"this process trains on {len(devices)} devices (DataParallel or a device_map), so it "
                "reports no MFU. Run one process per device, with torchrun for example.",
                key="several devices",
            )
        elif self._given is not None and self._given != "measure":
            self.source = "user"
        elif device.type == "meta":
            self.source = None
        elif self._given == "measure" or device.type == "cpu":
            self.source = "measured"
        elif self._card:
            self.source = "datasheet"
        else:
            self.source = None
            name, why = self.device_info.name, self.device_info.why_no_card
            self._problems.warn(f"no peak is known for {name!r}, so there is no MFU: it {why}. {_FIX}")
        self.when_devices_set()

    def of_mix(self, flops_by_precision: Mapping[str, float]) -> float | None:
        """Total FLOPs over the seconds they would take with each precision at its own peak."""
        total = sum(flops_by_precision.values())
        if self.source is None or self.device_info is None or not total:
            return None
        flops = seconds = 0.0
        mix = {self._given_precision: total} if self._given_precision else flops_by_precision
        for precision, amount in mix.items():
            negligible = amount < NEGLIGIBLE_PRECISION_SHARE * total
            peak = None if negligible and self.source == "measured" else self._of(precision)
            if peak:
                flops += amount
                seconds += amount / peak
            elif not negligible:
                self._problems.warn(
                    f"no {precision} peak is known for {self.device_info.name!r}, so there is no MFU. Use a "
                    f"precision that it supports, or add {precision} to peak_flops={{...}}."
                )
                return None
        return flops / seconds

    def of_each(self, precisions: Collection[str], mix: Mapping[str, float]) -> dict[str, float]:
        """The peaks of those `precisions` that have one. None is measured that the step's `mix` does not need."""
        total = sum(mix.values())
        is_at_hand = self.source != "measured" or self._given_precision is not None
        peaks = {
            precision: self._of(self._given_precision or precision)
            for precision in (precisions if self.source else ())
            if is_at_hand or mix.get(precision, 0) > NEGLIGIBLE_PRECISION_SHARE * total
        }
        return {precision: peak for precision, peak in peaks.items() if peak}

    def of_half_precision(self, flops_by_precision: Mapping[str, float]) -> float | None:
        """The 16-bit peak, whichever precisions ran."""
        datasheet = self._card.half_peak if self._card else None
        if self.source == "measured":
            # Many CPUs only emulate bf16, and fp32 is then the best that a program can get.
            return max(self._of("bf16") or 0, self._of("fp32") or 0) or None
        if isinstance(self._given, float):
            # One given number is the peak of the precision that ran, which need not be a 16-bit one.
            ran_in_half = main_precision(flops_by_precision) in ("bf16", "fp16")
            return self._given if ran_in_half else datasheet or self._given
        return self._of("bf16") or self._of("fp16") or datasheet

    def _of(self, precision: str) -> float | None:
        if isinstance(self._given, float):
            return self._given
        if isinstance(self._given, Mapping):
            return self._given.get(precision)
        if self.source == "measured" and self.device_info:
            return measured_peak(self.device_info.device, precision)
        return self._card.peaks.get(precision) if self._card else None


def main_precision(flops_by_precision: Mapping[str, float]) -> str | None:
    return max(flops_by_precision, key=flops_by_precision.__getitem__, default=None)
