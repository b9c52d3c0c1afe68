"""What one rank records when it makes no progress, and what the ranks' records say together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mfu_meter.base.quantities import format_seconds

# What a rank that stands still is waiting for.
RANKS, DEVICE = "ranks", "device"
# How the collective that it waits in fits those before: it has followed the same one before, only others, or is new.
USUAL, OUT_OF_TURN, NEW = "usual", "out of turn", "new"


@dataclass(frozen=True)
class Activity:
    """Where a rank is now."""

    phase: str
    seconds: float  # since its last progress
    collectives: int | None = None  # that it has started, in all its groups
    is_idle: bool = False  # nothing is expected of it, as of a notebook or a server between requests


@dataclass(frozen=True)
class Collective:
    group: str
    number: int  # in its group, from 1
    name: str
    sizes: str = ""  # where all ranks must agree on them


@dataclass(frozen=True)
class Stillness:
    """A time in which one rank made no progress."""

    began_at: float  # in seconds since the epoch
    seconds: float
    phase: str
    step: int  # how many it had begun
    stack: tuple[str, ...]  # each is `file:line in function`, and the innermost is last
    own_line: str | None = None  # the innermost that is in no installed library
    waits_for: str | None = None
    started: dict[str, int] = field(default_factory=dict)  # its collectives, by group
    unfinished: Collective | None = None  # the first of them that has not completed
    order: str = USUAL  # of that one
    is_overdue: bool = False  # it lasted as long as the shortest hang
    is_hang: bool = False  # it passed its own limit, and no other rank was busy
    is_over: bool = False


@dataclass(frozen=True)
class RankGroup:
    """Ranks that are in the same place. Those that recorded nothing have no stack."""

    ranks: tuple[int, ...]
    phase: str
    stack: tuple[str, ...] = ()
    own_line: str | None = None


@dataclass(frozen=True)
class Hang:
    seconds: float
    ongoing: bool
    ranks: tuple[int, ...]  # those that hold the others up
    reason: str
    groups: tuple[RankGroup, ...]  # theirs come first


def order_of(collective: Collective, done: Sequence[Collective]) -> str:
    *earlier, own = ((each.group, each.name, each.sizes) for each in (*done, collective))
    return NEW if own not in earlier else USUAL if (earlier[-1], own) in pairwise(earlier) else OUT_OF_TURN


_PLACES = {
    "data_wait": "a fetch",
    "checkpoint": "a save",
    "step": "a step",
    "eval": "evaluation",
    "compile": "a compile",
    "rollout_wait": "a rollout's wait",
}


def in_place(phase: str, seconds: float, waits_for: str | None = None) -> str:
    """Completes "it has been ..."."""
    place = "between steps" if phase == "other" else f"in {_PLACES.get(phase) or f'the phase {phase!r}'}"
    waiting = {RANKS: ", waiting for other ranks", DEVICE: ", waiting for the device", None: ""}.get(
        waits_for
    )
    return f"{place} for {format_seconds(seconds)}{waiting or ''}"


def rank_names(ranks: tuple[int, ...], most_ranges: int = 4) -> str:
    """Such as "ranks 0-4, 6 and 9-12". They are in order."""
    firsts = [index for index, rank in enumerate(ranks) if not index or ranks[index - 1] != rank - 1]
    ends = [*firsts[1:], len(ranks)]
    parts = [
        f"{ranks[first]}-{ranks[end - 1]}" if end - first > 1 else str(ranks[first])
        for first, end in zip(firsts[:most_ranges], ends, strict=False)
    ]
    if len(firsts) > most_ranges:
        parts.append(f"{len(ranks) - firsts[most_ranges]:,} more")
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
