"""The whole run's totals, and the arithmetic on them. Every second is in `spent` exactly once."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mfu_meter.timing import phases
from mfu_meter.timing.phases import DOWNTIME, LOST, OVERFLOW, STEP
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.sums import ratio

_MOST_PHASES = 64  # over all restarts, each of which may bring new names
_MOST_PEAKLESS_SHARE = 0.01  # of the FLOPs; leaving more out would lower effective MFU by over a hundredth


@dataclass(frozen=True)
class Spend:
    """Wall time, that time on all devices, and what it cost."""

    seconds: float = 0
    device_seconds: float = 0
    cost: float = 0

    def plus(self, other: Spend, times: float = 1) -> Spend:
        return Spend(
            max(self.seconds + times * other.seconds, 0),
            max(self.device_seconds + times * other.device_seconds, 0),
            max(self.cost + times * other.cost, 0),
        )

    def at(self, price_per_hour: float) -> Spend:
        return replace(self, cost=self.device_seconds * price_per_hour / 3600)


@dataclass(frozen=True)
class Progress:
    """Steps that the model's weights still hold. Amounts are the job's, as if all ranks were like this one.

    The mean of all ranks' is the job's own, which `run_dir/job_progress.py` works out.
    """

    spend: Spend = Spend()
    ideal_seconds: float = 0  # what a rank's FLOPs would have taken at peak
    flops: float = 0
    peakless_flops: float = 0  # those whose peak is not known
    tokens: float = 0
    generated_tokens: float = 0
    padding_tokens: float = 0  # those among `tokens` that are known to be
    optimizer_steps: float | None = 0  # the same on all ranks; None if an attempt's files do not have them

    @staticmethod
    def of_process(reading: Reading, devices: int) -> Progress:
        """Without its time. In a pipeline, the first stage's rank counts the tokens of all."""
        sums, unpadded = reading.sums, reading.unpadded_tokens
        counting = devices / reading.pipeline.ranks if reading.pipeline else devices
        return Progress(
            ideal_seconds=sums.ideal_seconds,
            flops=devices * (sums.model_flops or 0),
            peakless_flops=devices * sums.peakless_flops,
            tokens=counting * (sums.tokens or 0),
            generated_tokens=counting * (sums.generated_tokens or 0),
            padding_tokens=0 if unpadded is None else counting * max((sums.tokens or 0) - unpadded, 0),
            optimizer_steps=sums.optimizer_steps,
        )

    def plus(self, other: Progress, times: float = 1) -> Progress:
        mine, theirs = self.optimizer_steps, other.optimizer_steps
        return Progress(
            self.spend.plus(other.spend, times),
            max(self.ideal_seconds + times * other.ideal_seconds, 0),
            max(self.flops + times * other.flops, 0),
            max(self.peakless_flops + times * other.peakless_flops, 0),
            max(self.tokens + times * other.tokens, 0),
            max(self.generated_tokens + times * other.generated_tokens, 0),
            max(self.padding_tokens + times * other.padding_tokens, 0),
            None if mine is None or theirs is None else max(mine + times * theirs, 0),
        )


@dataclass(frozen=True)
class Totals:
    spent: dict[str, Spend] = field(default_factory=dict)  # here `step` holds lost steps too
    kept: Progress = Progress()
    restarts: int = 0
    checkpoints: int = 0
    price_per_hour: float | None = None  # the latest

    @staticmethod
    def of_process(reading: Reading, devices: int, price_per_hour: float | None) -> Totals:
        price = devices * (price_per_hour or 0) / 3600
        spent = {
            phase: Spend(taken, taken * devices, taken * price) for phase, taken in reading.seconds.items()
        }
        kept = replace(Progress.of_process(reading, devices), spend=spent.get(STEP, Spend()))
        return Totals(spent, kept, 0, reading.checkpoints, price_per_hour)

    def then(self, later: Totals) -> Totals:
        """These totals, followed by a later attempt's."""
        spent = dict(self.spent)
        for phase, spend in later.spent.items():
            if phase not in spent and phase not in phases.OF_A_RUN and len(spent) >= _MOST_PHASES:
                phase = OVERFLOW
            spent[phase] = spent[phase].plus(spend) if phase in spent else spend
        return Totals(
            spent,
            self.kept.plus(later.kept),
            self.restarts + later.restarts,
            self.checkpoints + later.checkpoints,
            self.price_per_hour if later.price_per_hour is None else later.price_per_hour,
        )

    def restarted(self, kept: Progress, downtime_seconds: float) -> Totals:
        """Downtime is shown, not billed."""
        return replace(self, kept=kept).then(Totals({DOWNTIME: Spend(downtime_seconds)}, restarts=1))

    def at(self, price_per_hour: float) -> Totals:
        spent = {phase: spend.at(price_per_hour) for phase, spend in self.spent.items()}
        kept = replace(self.kept, spend=self.kept.spend.at(price_per_hour))
        return replace(self, spent=spent, kept=kept, price_per_hour=price_per_hour)

    def holds(self, progress: Progress) -> bool:
        """Whether enough step time was spent to have made this progress."""
        return progress.spend.seconds <= self.spent.get(STEP, Spend()).seconds + 1e-6

    @property
    def by_phase(self) -> dict[str, Spend]:
        by_phase = {**dict.fromkeys(phases.OF_A_RUN, Spend()), **self.spent}
        lost = by_phase[STEP].plus(self.kept.spend, -1)
        return {**by_phase, STEP: self.kept.spend, LOST: lost if lost.seconds > 1e-9 else Spend()}

    @property
    def total(self) -> Spend:
        spends = self.spent.values()
        return Spend(*(sum(getattr(spend, name) for spend in spends) for name in vars(self.kept.spend)))

    @property
    def wasted(self) -> Spend:
        return self.total.plus(self.kept.spend, -1)

    @property
    def goodput(self) -> float | None:
        return ratio(self.kept.spend.seconds, self.total.seconds)

    @property
    def effective_mfu(self) -> float | None:
        has_peak = (
            self.kept.ideal_seconds > 0 and self.kept.peakless_flops <= _MOST_PEAKLESS_SHARE * self.kept.flops
        )
        return ratio(self.kept.ideal_seconds, self.total.seconds) if has_peak else None
