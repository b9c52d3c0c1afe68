"""One kind of work in a job, such as training or decode: its share of the time, and what bounds its speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from mfu_meter.snapshot import Details, figures_by_kind
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, KINDS, PREFILL, ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.sums import Sums, ratio

LABELS = {
    TRAIN: "training",
    PREFILL: "prefill",
    DECODE: "decode",
    FORWARD_ONLY: "other passes",
    ROLLOUT_WAIT: "waiting",
}


@dataclass(frozen=True)
class Kind:
    """With its defaults, it is one that has not occurred."""

    name: str
    sums: Sums = field(default_factory=Sums)  # of all ranks
    share: float = 0  # of wall time
    tokens_per_second: float | None = None  # of all ranks, over its own time

    @property
    def label(self) -> str:
        return LABELS[self.name]

    @property
    def call_seconds(self) -> float | None:
        """Of the mean timed call or step, without the wait before it."""
        return ratio(self.sums.timed_step_seconds, self.sums.timed_calls)

    @property
    def tokens_per_call(self) -> float | None:
        """For decode, the batch size."""
        return ratio(self.sums.call_tokens or 0, self.sums.calls) or None

    @property
    def floor_share(self) -> float | None:
        """The share of its own time that its floor takes. Above 1, it beats the floor."""
        ceiling, reached = self.sums.ceiling_mfu, self.sums.compute_mfu
        return None if ceiling is None or reached is None else ratio(reached, ceiling)

    @property
    def memory_share(self) -> float | None:
        """The share of its own time by which memory traffic holds its passes above compute."""
        floor = self.floor_share
        return None if floor is None else min(floor, 1) * self.sums.memory_seconds / self.sums.floor_seconds

    @property
    def has_memory_ceiling(self) -> bool:
        """Whether memory traffic, more than arithmetic, sets the ceiling."""
        return self.sums.memory_seconds > self.sums.floor_seconds / 2

    @property
    def idle_slot_share(self) -> float:
        """Of the places in its generated batches, those that only padded a sequence that had ended."""
        sums = self.sums
        # The generated tokens include each sequence's first, which is prefill's, and the rows include all beams.
        places = sums.idle_slots + (sums.generated_tokens or 0)
        return min(ratio(sums.idle_slots, min(places, sums.call_tokens or places)) or 0, 1)


def sums_by_kind(rank: Details) -> dict[str, Sums]:
    """Of the kinds that have occurred on this rank."""
    by_kind = rank.reading.by_kind or {TRAIN: rank.reading.sums}
    return {name: by_kind[name] for name in figures_by_kind(by_kind)}


def time_fractions(by_kind: Mapping[str, Sums]) -> dict[str, float]:
    """Each kind's part of the phase `step`. They add up to 1."""
    booked = {name: max(sums.booked_seconds, 0) for name, sums in by_kind.items()}
    whole = sum(booked.values())
    return {name: seconds / whole if whole else 1 / len(booked) for name, seconds in booked.items()}


def kinds_of(ranks: Sequence[Details], step_share: float) -> dict[str, Kind]:
    """Those that have occurred on any rank. Their shares add up to `step_share`."""
    tables = [sums_by_kind(rank) for rank in ranks]
    groups = {name: own for name in KINDS if (own := [table[name] for table in tables if name in table])}
    merged = {name: reduce(Sums.plus, own) for name, own in groups.items()}
    kinds = {}
    for name, fraction in time_fractions(merged).items():
        rate = sum(ratio(sums.timed_call_tokens, sums.timed_step_seconds) or 0 for sums in groups[name])
        # Ranks that have not reported are taken to be like the rest.
        rate *= ranks[0].world_size / len(ranks)
        kinds[name] = Kind(name, merged[name], step_share * fraction, rate or None)
    return kinds
