"""Merges the ranks' records of a hang, and names those that hold the others up. One that only waits is never named."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from mfu_meter.base.hangs import (
    DEVICE,
    OUT_OF_TURN,
    RANKS,
    USUAL,
    Collective,
    Hang,
    RankGroup,
    Stillness,
    in_place,
    rank_names,
)
from mfu_meter.snapshot import Details

_CLOCK_SKEW_SECONDS = 5
_MOST_GROUPS = 32
SILENT, CLOSED, UNKNOWN = "silent", "closed", "unknown"  # the phases of ranks that recorded nothing
_NO_SIGN = "given no sign of life, as when a process is stopped or killed, or a call holds the GIL"

Records = dict[int, Stillness]  # by rank


def latest_hang(ranks: Sequence[Details], stale: Sequence[Details], *, is_alive: bool) -> Hang | None:
    """Of one launch. The `stale` ranks stopped writing before the others."""
    everyone = [*ranks, *stale]
    records = [record for rank in everyone for record in rank.stillnesses]
    # A collective's timeout may end a job that is still within a longer limit, as for its first save.
    is_cut_off = not is_alive and not any(rank.finished for rank in everyone)
    anchors = [
        each
        for each in records
        if each.is_hang or (is_cut_off and each.is_overdue and each.waits_for == RANKS)
    ]
    while anchors:
        anchor = max(anchors, key=lambda each: each.began_at)
        if hang := _hang_around(anchor, ranks, stale, is_alive):
            return hang
        anchors = [each for each in anchors if not _overlap(each, anchor)]
    return None


def _overlap(one: Stillness, other: Stillness) -> float:
    """In seconds, and generously, since hosts' clocks differ."""
    ends = (each.began_at + each.seconds for each in (one, other))
    return max(min(ends) - max(one.began_at, other.began_at) + _CLOCK_SKEW_SECONDS, 0)


def _hang_around(
    anchor: Stillness, ranks: Sequence[Details], stale: Sequence[Details], is_alive: bool
) -> Hang | None:
    records = {
        rank.rank: record
        for rank in (*ranks, *stale)
        for record in sorted(rank.stillnesses, key=partial(_overlap, anchor))
        if _overlap(record, anchor)
    }
    ongoing = is_alive and any(
        not (rank.closed or records[rank.rank].is_over) for rank in ranks if rank.rank in records
    )
    waiting = {rank for rank, record in records.items() if record.waits_for == RANKS}
    # A rank that was frozen and has gone on has no record. Nothing else explains a hang in which all others waited.
    was_frozen = anchor.is_hang and anchor.is_over and not ongoing and len(waiting) == len(records)
    absent = {rank.rank: CLOSED if rank.closed else SILENT for rank in stale if rank.rank not in records}
    for rank in ranks:
        if rank.rank not in records:
            had_closed = rank.closed and rank.taken_at < anchor.began_at + anchor.seconds / 2
            absent[rank.rank] = CLOSED if had_closed else SILENT if was_frozen else UNKNOWN
    is_all_waiting = all(rank in waiting for rank, record in records.items() if record.is_hang)
    is_another_busy = UNKNOWN in absent.values() or (
        ongoing and any(not record.is_hang and rank not in waiting for rank, record in records.items())
    )
    if is_all_waiting and is_another_busy and (ongoing or not anchor.is_hang):
        return None
    culprits = _culprits(records, absent, waiting)
    seconds = max(record.seconds for record in records.values())
    reason = _reason(culprits, records, absent, ongoing)
    return Hang(seconds, ongoing, culprits, reason, _groups(records, absent, set(culprits)))


def _culprits(records: Records, absent: dict[int, str], waiting: set[int]) -> tuple[int, ...]:
    gone = [rank for rank, phase in absent.items() if phase != UNKNOWN]
    stuck = [rank for rank in records if rank not in waiting]
    if not waiting and not absent and (len(records) > 1 or records[stuck[0]].waits_for == DEVICE):
        return ()
    silent = [rank for rank in gone if absent[rank] == SILENT]
    return tuple(sorted((silent or stuck or gone or _out_of_step(records)) if waiting else stuck or silent))


def _out_of_step(records: Records) -> list[int]:
    """Where all ranks wait: those that have taken a wrong turn, and so lack a collective that others wait in."""
    odd = {rank for rank, record in records.items() if record.order != USUAL}
    if 0 < 2 * len(odd) < len(records):
        suspects = odd
    elif len(records) < 2 * len(odd) < 2 * len(records):
        suspects = records.keys() - odd
    else:  # there is no majority
        first_step = min(record.step for record in records.values())
        skipped = {rank for rank in odd if records[rank].order == OUT_OF_TURN}
        suspects = skipped or {rank for rank, record in records.items() if record.step > first_step}
    awaited = _awaited(record for rank, record in records.items() if rank not in suspects)
    # A rank that is merely behind, as on a GPU, waits for something that the others have started.
    own = {rank: wanted for rank in suspects if (wanted := records[rank].unfinished)}
    others = [record for rank, record in records.items() if rank not in suspects]
    is_awaiting_them = {
        wanted: any(_lacks(each, wanted) for each in others)
        for wanted in list(set(own.values()))[:_MOST_GROUPS]
    }
    return [
        rank
        for rank, wanted in own.items()
        if is_awaiting_them.get(wanted) and _missed(records[rank], awaited)
    ]


def _awaited(records: Iterable[Stillness]) -> dict[str, Collective]:
    """By group: the collective that most ranks wait in."""
    counts = Counter(each.unfinished for each in records if each.unfinished)
    return {wanted.group: wanted for wanted, _ in reversed(counts.most_common())}


def _lacks(record: Stillness, wanted: Collective) -> bool:
    """It is in that group, and has not started it, or has started another in its place."""
    own = record.unfinished
    is_in_its_place = (
        own is not None and own != wanted and (own.group, own.number) == (wanted.group, wanted.number)
    )
    return is_in_its_place or record.started.get(wanted.group, wanted.number) < wanted.number


def _missed(record: Stillness, awaited: dict[str, Collective]) -> Collective | None:
    of_its_groups = (awaited[group] for group in record.started if group in awaited)
    return next((wanted for wanted in of_its_groups if _lacks(record, wanted)), None)


def _without_culprit(records: Records, ranks: int, ongoing: bool) -> str:
    places = Counter((each.phase, each.waits_for) for each in records.values())
    ((phase, waits_for), count), seconds = (
        places.most_common(1)[0],
        min(each.seconds for each in records.values()),
    )
    who = "The job" if ranks == 1 else "Every rank" if count == ranks else f"Of {ranks:,} ranks, {count:,}"
    has = "had" if not ongoing else "have" if 1 < count < ranks else "has"
    nobody = ", and the evidence names no rank" * (ranks > 1)
    return f"{who} {has} been {in_place(phase, seconds, waits_for)}{nobody}."


def _reason(culprits: tuple[int, ...], records: Records, absent: dict[int, str], ongoing: bool) -> str:
    if not culprits:
        return _without_culprit(records, len(records) + len(absent), ongoing)
    who, has = rank_names(culprits).capitalize(), "had" if not ongoing else "have" if culprits[1:] else "has"
    if (own := records.get(culprits[0])) is None:
        return f"{who} {has} {'exited' if absent[culprits[0]] == CLOSED else _NO_SIGN}."
    missed = _missed(own, _awaited(records[rank] for rank in sorted(records.keys() - set(culprits))))
    joined = f"{has} not joined {missed.name} {missed.number:,}, and " if missed else ""
    waits_for = None if own.waits_for == RANKS else own.waits_for
    return f"{who} {joined}{has} been {in_place(own.phase, own.seconds, waits_for)}."


def _groups(records: Records, absent: dict[int, str], culprits: set[int]) -> tuple[RankGroup, ...]:
    places: dict[tuple[bool, str, tuple[str, ...], str | None], list[int]] = defaultdict(list)
    for rank, record in records.items():
        places[rank in culprits, record.phase, record.stack, record.own_line].append(rank)
    for rank, phase in absent.items():
        places[rank in culprits, phase, (), None].append(rank)
    ordered = sorted(places, key=lambda place: (not place[0], -len(places[place]), min(places[place])))
    return tuple(RankGroup(tuple(sorted(places[place])), *place[1:]) for place in ordered[:_MOST_GROUPS])
