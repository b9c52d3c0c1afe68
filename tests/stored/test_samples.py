"""What each released version of the formats stored arrives whole, field by field.

- v1/ is a small run on a fake clock. It is mostly zeros, and is older than the field `timed_step_seconds`.
- every_field/v1/ was written by release 0.1.0 through make_every_field.py, which says how.
- rollouts/v1/ was written by commit 6bce968 through make_rollouts.py.

A sample is never edited. Expected values come from its raw JSON.
"""

import json
import shutil
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.cli.arguments import read_job
from mfu_meter.stored.formats import FORMATS, decode, encode
from tests.support.jobs import Attempt, ledger_in
from tests.support.lin import FORWARD, LIN

STORED = Path(__file__).parent
SAMPLES = sorted(str(path.relative_to(STORED)) for path in STORED.rglob("*.json"))
FULL_SAMPLES = [name for name in SAMPLES if name.startswith("every_field/")]
KINDS = {each.name: kind for kind, each in FORMATS.items()}
# Where a stored field lives, if not in an attribute of its own name.
LIVE_PATHS = {
    "unsettled_seconds": ("pending_seconds",),
    "settled_compile_seconds": ("finished_compile_seconds",),
    "forward_seconds": ("part_seconds", "forward"),
    "backward_seconds": ("part_seconds", "backward"),
    "optimizer_seconds": ("part_seconds", "optimizer"),
}
# The keys of these are phases or precisions, and not fields.
MAPPINGS = {"spent", "seconds", "flops_by_precision", "peaks_by_precision"}
OPTIONAL_FIELDS = {"timed_step_seconds"}
HEADER = {("format",), ("version",)}


def raw(name):
    data = json.loads((STORED / name).read_text())
    return json.loads(data["mfu_meter"]) if name.endswith("state.json") else data


def decoded(data):
    return decode(KINDS[data["format"]], json.dumps(data))


def nodes(value, path=()):
    """Each value inside JSON data, with the keys and indices that lead to it."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from nodes(item, (*path, key))


def leaves(data):
    """An empty list or dict is a leaf too."""
    return {path: value for path, value in nodes(data) if path not in HEADER and not any(nodes(value))}


def live_value(live, path):
    renamed = {} if "modules" in path else LIVE_PATHS
    for key in (part for name in path for part in renamed.get(name, (name,))):
        live = live[key] if isinstance(live, Mapping | list | tuple) else getattr(live, key)
    return list(live) if isinstance(live, tuple) else live


@pytest.mark.parametrize("is_full", [False, True])
def test_every_version_of_every_format_has_a_sample(is_full):
    samples = [raw(name) for name in SAMPLES if (name in FULL_SAMPLES) == is_full]
    assert {(data["format"], data["version"]) for data in samples} == {
        (each.name, version) for each in FORMATS.values() for version in range(1, each.version + 1)
    }


@pytest.mark.parametrize("name", FULL_SAMPLES)
def test_a_full_sample_would_show_a_dropped_or_swapped_field(name):
    data = raw(name)
    empty = {path[-1] for path, value in leaves(data).items() if not value and "steps_by_bucket" not in path}
    assert empty <= {"rank", "finished", "flops_are_given"}  # which differ between the two ranks
    data = {key: value for key, value in data.items() if key not in ("version", "rank")}
    for record in (data, *(value for _, value in nodes(data) if isinstance(value, dict))):
        numbers = [value for value in record.values() if type(value) in (int, float)]
        assert len(set(numbers)) == len(numbers), record


@pytest.mark.parametrize("name", SAMPLES)
def test_each_stored_value_arrives_in_its_attribute(name):
    stored, live = leaves(raw(name)), decoded(raw(name))
    assert {path: live_value(live, path) for path in stored} == stored


@pytest.mark.parametrize("name", SAMPLES)
def test_each_stored_value_is_written_back(name):
    stored, written = leaves(raw(name)), json.loads(encode(decoded(raw(name))))
    assert {path: reduce(getitem, path, written) for path in stored} == stored
    assert written["format"] == raw(name)["format"]


@pytest.mark.parametrize("name", FULL_SAMPLES)
def test_a_file_that_lacks_a_required_field_is_refused_by_its_name(name):
    data = raw(name)
    for path, value in list(nodes(data)):
        *above, field = path
        if path in HEADER or isinstance(field, int) or MAPPINGS.intersection(above[-1:]):
            continue
        record = reduce(getitem, above, data)
        del record[field]
        if field in OPTIONAL_FIELDS:
            assert live_value(decoded(data), path) == 0
        else:
            with pytest.raises(Unreadable, match=f"the field {field} is missing"):
                decoded(data)
        record[field] = value


@pytest.mark.parametrize("name", [name for name in SAMPLES if "/ranks/" in name and "rollouts" not in name])
def test_the_steps_of_a_released_file_are_all_training_with_known_flops(name):
    reading = decoded(raw(name)).reading
    assert (reading.by_kind, reading.sums.unknown_steps) == ({"train": reading.sums}, 0)


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("v*")))
def test_what_each_format_version_stored_still_opens(clock, tmp_path, warnings, version):
    """Each holds one run at $3,600 an hour: 20 steps of 1 s, a 2 s checkpoint, 8 more steps, and a failure."""
    shutil.copytree(STORED / version / "run", tmp_path / "run")
    job = read_job("run")
    assert (job.first.run, job.status, job.sums.mfu, job.totals.goodput) == (
        "stored",
        "failed",
        approx(0.1),
        28 / 30,
    )
    clock.now = ledger_in(tmp_path / "run")["saved_at"] - clock.epoch + 30
    resumed = Attempt(clock, json.loads((STORED / version / "state.json").read_text())).steps(40)
    assert resumed.spent() == {"step": 60, "checkpoint": 2, "lost": 8, "downtime": 30}
    assert (resumed.meter.snapshot().run, resumed.meter.snapshot().cost, warnings()) == (
        "stored",
        approx(70),
        [],
    )


def test_a_run_with_rollouts_resumes(clock, tmp_path, warnings):
    """Its start-up was its first call, and it saved after three rounds of four."""
    shutil.copytree(STORED / "rollouts/v1/run", tmp_path / "run")
    job = read_job("run")
    assert (job.status, job.sums.model_flops, job.flops_exact) == ("failed", 4 * (4 * FORWARD + LIN), True)
    clock.now = ledger_in(tmp_path / "run")["saved_at"] - clock.epoch + 30
    resumed = Attempt(clock, json.loads((STORED / "rollouts/v1/state.json").read_text())).steps(10)
    assert (resumed.spent(), warnings()) == ({"step": 3 * 3 + 10, "lost": 3, "downtime": 30}, [])
