"""Puts several meters' series into one exposition."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

Member = TypeVar("Member", bound=Collector)


class Merged(Collector, Generic[Member]):
    """Of members with the same run and rank only the last is shown, so no series repeats."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self.members = list(members)

    def collect(self) -> Iterable[Metric]:
        collected = (list(member.collect()) for member in self.members)
        newest = {_run_and_rank(families): families for families in collected}
        merged: dict[str, Metric] = {}
        for family in (family for families in newest.values() for family in families):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()


def _run_and_rank(families: list[Metric]) -> tuple[str | None, str | None]:
    labels = next((sample.labels for family in families for sample in family.samples), {})
    return labels.get("run"), labels.get("rank")
