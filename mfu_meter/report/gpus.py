"""What a job's GPUs said of themselves through NVML. Ranks that share a card each report all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from mfu_meter.hardware.telemetry import Telemetry
from mfu_meter.snapshot import Details
from mfu_meter.timing.sums import ratio


class Gpus:
    """Each card counts once. A mean is of the cards that have the figure, and what none has is None."""

    def __init__(self, ranks: Sequence[Details]) -> None:
        by_uuid: dict[str, list[Telemetry]] = {}
        for rank in ranks:
            by_uuid.setdefault(rank.gpu_uuid, []).append(rank.telemetry or Telemetry())
        self._cards = list(by_uuid.values())
        # All of a pipeline's cards work on the tokens that its first stage counts.
        self._needs_all_cards = any(rank.reading.pipeline for rank in ranks)
        self._has_all_ranks = len(ranks) == ranks[0].world_size

    @property
    def joules(self) -> float | None:
        """None unless each card's is known."""
        joules = self._of_each(lambda each: each.joules)
        return sum(joules) if len(joules) == len(self._cards) else None

    @property
    def watts(self) -> float | None:
        return _mean(self._of_each(lambda each: each.watts))

    @property
    def utilization(self) -> float | None:
        return _mean(self._of_each(lambda each: each.utilization))

    @property
    def clock_ratio(self) -> float | None:
        return _mean(self._of_each(lambda each: each.clock_ratio))

    @property
    def tensor_utilization(self) -> float | None:
        return _mean(self._of_each(lambda each: each.tensor_utilization))

    def may_idle_for(self, share: float) -> bool:
        """Whether their utilisation leaves room for that share of train time, give or take."""
        return self.utilization is None or 1 - self.utilization >= share / 2

    @property
    def fullest(self) -> Telemetry | None:
        """The card that has had the most memory in use."""
        known = (each for card in self._cards for each in card if each.peak_memory_bytes)
        return max(known, key=lambda each: each.peak_memory_bytes or 0, default=None)

    @property
    def throttled_shares(self) -> dict[str, float]:
        """By reason, of the card that it held down most."""
        shares: dict[str, float] = {}
        for each in (each for card in self._cards for each in card):
            for reason, share in each.throttled_shares.items():
                shares[reason] = max(shares.get(reason, 0), share)
        return shares

    @property
    def tokens_per_joule(self) -> float | None:
        return self._per_joule(lambda each: each.tokens)

    @property
    def generated_tokens_per_joule(self) -> float | None:
        return self._per_joule(lambda each: each.generated_tokens)

    def _of_each(self, figure: Callable[[Telemetry], float | None]) -> list[float]:
        known = (_known(map(figure, card)) for card in self._cards)
        return [max(figures) for figures in known if figures]

    def _per_joule(self, amount: Callable[[Telemetry], float]) -> float | None:
        cards = [card for card in self._cards if all(each.token_joules for each in card)]
        if self._needs_all_cards and not (self._has_all_ranks and len(cards) == len(self._cards)):
            return None
        joules = sum(fmean(each.token_joules or 0 for each in card) for card in cards)
        return ratio(sum(amount(each) for card in cards for each in card), joules) or None


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]


def _mean(figures: Sequence[float]) -> float | None:
    return fmean(figures) if figures else None
