"""Every field of the classes that the meter computes with survives being stored, also one that is added later."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from itertools import count

import pytest

from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.goodput.state import Ledger, State
from mfu_meter.goodput.totals import Progress, Spend, Totals
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import FORMATS, decode, encode
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.sums import Sums

KEYS = {"part_seconds": ("forward", "backward", "optimizer"), "by_kind": ("train", "rollout")}


def filled(kind, numbers, name=""):
    """A `kind` in which no field has its default, and no two numbers or texts are equal."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return filled(inner[0], numbers, name)
    if origin in (list, tuple):
        return origin(filled(inner[0], numbers) for _ in range(2))
    if origin in (dict, Mapping):
        return {key: filled(inner[1], numbers) for key in KEYS.get(name, ("step", "eval"))}
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{f.name: filled(hints[f.name], numbers, f.name) for f in dataclasses.fields(kind)})
    number = next(numbers)
    return {bool: True, int: number, float: number + 0.5, str: f"text {number}"}[kind]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_live_field_survives_a_round_trip(kind):
    value = filled(kind, count(10_000, -1))  # downwards, so that less step time is kept than was spent
    assert decode(kind, encode(value)) == value


@pytest.mark.parametrize("kinds", [["train"], ["rollout"], ["train", "rollout", "inference"]])
def test_the_sums_of_each_kind_of_step_survive_a_round_trip(kinds):
    by_kind = {kind: Sums(steps=steps) for steps, kind in enumerate(kinds, 1)}
    reading = Reading(sums=Sums(steps=sum(range(len(kinds) + 1))), by_kind=by_kind)
    text = encode(Details("run", reading=reading))
    assert decode(Details, text).reading == reading
    assert (json.loads(text)["reading"]["by_kind"] is None) == (kinds == ["train"])  # or it is stored twice


@pytest.mark.parametrize("kind", [State, Ledger])
def test_a_run_that_keeps_more_step_time_than_it_spent_is_refused(kind):
    totals = Totals({"step": Spend(seconds=5)}, Progress(Spend(seconds=6)))
    with pytest.raises(Unreadable, match="keeps more step time than it spent"):
        decode(kind, encode(kind("run", "id", "launch", 0, totals)))
