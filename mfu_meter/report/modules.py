"""A job's table of modules: one rank's mean step, with each row's share of the time and of the FLOPs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from mfu_meter.base.breakdown import (
    AMOUNTS,
    GRADIENT_SYNC,
    OUTSIDE_NAME,
    PIPELINE_BUBBLE,
    ROOT_NAME,
    UPDATE,
    ModuleKey,
    ModuleRow,
    added,
)
from mfu_meter.timing.sums import ratio

_FEWEST_FLOPS_SHARE = 0.005  # less would be shown as 0%
_LABELS = {PIPELINE_BUBBLE: "(pipeline bubble)", UPDATE: "(optimizer)", GRADIENT_SYNC: "(end of backward)"}


@dataclass(frozen=True)
class ModuleLine:
    """What a report shows of a row. A share is of the whole step, and None where it is unknown."""

    label: str
    row: ModuleRow
    time_share: float | None
    flops_share: float | None
    bytes_share: float | None

    @property
    def is_module(self) -> bool:
        return self.row.name != OUTSIDE_NAME

    @property
    def has_flops(self) -> bool:
        return (self.flops_share or 0) >= _FEWEST_FLOPS_SHARE


def mean_rows(tables: Sequence[Sequence[ModuleRow]]) -> list[ModuleRow]:
    """Each amount is the mean of the ranks that know it."""
    groups: dict[ModuleKey, list[ModuleRow]] = {}
    for table in tables:
        for row in table:
            groups.setdefault(row.key, []).append(row)
    means = []
    for key, rows in groups.items():
        total = added(key, rows)
        counts = {name: sum(getattr(row, name) is not None for row in rows) for name in AMOUNTS}
        means.append(replace(total, **{name: getattr(total, name) / n for name, n in counts.items() if n}))
    return means


def with_regions_whole(rows: Sequence[ModuleRow], regions: Collection[str] = ()) -> list[ModuleRow]:
    """The modules inside a compiled region have no time, so their work joins the row whose time covers them.

    So do all the modules inside those that `regions` names.
    """
    timed = {
        row.name: row.key for row in sorted(rows, key=lambda row: row.is_compiled) if row.seconds is not None
    }
    groups: dict[ModuleKey, list[ModuleRow]] = {}
    for row in rows:
        parts = row.name.split(".")
        outward = [*(".".join(parts[:length]) for length in range(len(parts), 0, -1)), ROOT_NAME]
        covering = [name for name in outward if name in timed and row.name != OUTSIDE_NAME]
        names = [name for name in reversed(covering) if name in regions] or (
            covering if row.seconds is None else []
        )
        groups.setdefault(timed[names[0]] if names else row.key, []).append(row)
    return [added(key, group) for key, group in groups.items()]


def lines_of(rows: Sequence[ModuleRow]) -> list[ModuleLine]:
    """The slowest first. A row's class is shown where its name alone would not tell it apart."""
    total, kinds = added(ModuleKey("", ""), rows), Counter(row.name for row in rows)

    def share(part: float | None, whole: float | None) -> float | None:
        return None if part is None else ratio(part, whole or 0)

    def label(row: ModuleRow) -> str:
        if row.is_loss and "loss" not in row.name.lower():
            return (
                "(loss)"
                if row.name == ROOT_NAME
                else f"(loss, in {row.name})"
                if row.kind
                else "(outside), with the loss"
            )
        needs_kind = row.kind and (kinds[row.name] > 1 or row.name.endswith("*"))
        return _LABELS.get(row.key) or (f"{row.name} ({row.kind})" if needs_kind else row.name)

    lines = [
        ModuleLine(
            label(row),
            row,
            share(row.seconds, total.seconds),
            share(row.model_flops, total.model_flops),
            share(row.bytes_moved, total.bytes_moved),
        )
        for row in rows
    ]
    return sorted(lines, key=lambda line: (-(line.time_share or 0), -(line.flops_share or 0), line.label))
