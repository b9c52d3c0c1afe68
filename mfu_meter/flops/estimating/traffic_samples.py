"""Keeps the traffic of deep counts by module, and says what another step moved outside its matmuls."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mfu_meter.base.breakdown import UPDATE, ModuleKey
from mfu_meter.base.work import Traffic
from mfu_meter.flops.roofline import OpCost, by_module, traffic_of

_MOST_SAMPLES = 16
_LOSS_SHARE = 1 / 3  # of a row's bytes. Casting and shifting the logits take up to half.


class ModuleWork(NamedTuple):
    model_flops: float
    traffic: Traffic


class TrafficSample(NamedTuple):
    """One counted step, without its update."""

    number: int
    flops: float
    ops: int
    rest: Traffic  # of the ops that have no FLOPs
    modules: Mapping[ModuleKey, ModuleWork]
    losses: frozenset[ModuleKey]  # the rows whose own work is mostly a loss


class TrafficSamples:
    """The training thread writes it, and any thread may read `latest` and `update`, which are only replaced.

    An update moves the same whatever the batch, and under accumulation few steps have one. So it is kept apart.
    """

    def __init__(self) -> None:
        self.latest: tuple[TrafficSample, ...] = ()
        self.update: Traffic | None = None  # None until a step that has one is counted
        self._by_flops: dict[float, Traffic] = {}

    def add(
        self,
        number: int,
        ops: Sequence[tuple[OpCost, int]],
        peaks: Mapping[str, float],
        bytes_per_second: float | None,
        *,
        updated: bool,
    ) -> None:
        modules = {
            key: ModuleWork(
                sum(op.model_flops * n for op, n in own), traffic_of(own, peaks, bytes_per_second)
            )
            for key, own in by_module(ops).items()
            if isinstance(key, ModuleKey)
        }
        update = modules.pop(UPDATE, ModuleWork(0, Traffic())).traffic._replace(memory_seconds=0)
        rest = traffic_of(
            (each for each in ops if not each[0].precision and each[0].module != UPDATE),
            peaks,
            bytes_per_second,
        )
        flops = sum(work.model_flops for work in modules.values())
        in_loss = by_module(each for each in ops if each[0].is_loss)
        losses = frozenset(
            key
            for key, work in modules.items()
            if not work.model_flops
            and sum(op.bytes_moved * n for op, n in in_loss.get(key, ()))
            > _LOSS_SHARE * work.traffic.bytes_moved
        )
        # The first step is unlike the rest: it has no gradients to add to, and may fill caches.
        kept = [each for each in self.latest[1 - _MOST_SAMPLES :] if each.number > 1 or each.flops != flops]
        self.latest = (
            *kept,
            TrafficSample(
                number, flops, sum(n for op, n in ops if op.module != UPDATE), rest, modules, losses
            ),
        )
        self.update = update if updated else self.update
        self._by_flops = {
            size: Traffic().plus(_total(alike), 1 / len(alike))
            for size in {each.flops for each in self.latest if each.flops}
            for alike in [[each.rest for each in self.latest if each.flops == size]]
        }

    def estimate(self, flops: float) -> Traffic | None:
        """On the line between the counted steps on either side, or in proportion to the nearest."""
        known = self._by_flops
        if flops in known or not known:
            return known.get(flops)
        below = max((size for size in known if size < flops), default=None)
        above = min((size for size in known if size > flops), default=None)
        if below is not None and above is not None:
            share = (flops - below) / (above - below)
            return Traffic().plus(known[below], 1 - share).plus(known[above], share)
        nearest = min(known, key=lambda size: abs(size - flops))
        return Traffic().plus(known[nearest], flops / nearest)


def _total(traffics: Sequence[Traffic]) -> Traffic:
    return Traffic(*map(sum, zip(*traffics, strict=True)))
