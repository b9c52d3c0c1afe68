"""`Format`, on a made-up format: version 1 had `minutes`, version 2 `seconds`, and version 3 renamed that."""

import json
from dataclasses import dataclass, replace

import pytest

from mfu_meter.base.versioned_json import Format, NewerVersion, Unreadable


@dataclass(frozen=True)
class Lap:
    wall_seconds: float
    note: str = "none"


def to_seconds(data):
    return {**data, "seconds": 60 * data["minutes"]}


def to_wall_seconds(data):
    return {**data, "wall_seconds": data["seconds"]}


LAP = Format("test.lap", Lap, (to_seconds, to_wall_seconds))


def file(version, **fields):
    return json.dumps({"format": "test.lap", "version": version, **fields})


@pytest.mark.parametrize(
    ("text", "expected_runs"),
    [
        (file(1, minutes=2), [to_seconds, to_wall_seconds]),
        (file(2, seconds=120), [to_wall_seconds]),
        (file(3, wall_seconds=120), []),
    ],
)
def test_migrations_run_in_order_from_the_files_version_on(text, expected_runs):
    runs = []

    def noted(migrate):
        return lambda data: runs.append(migrate) or migrate(data)

    assert replace(LAP, migrations=tuple(map(noted, LAP.migrations))).decode(text) == Lap(2 * 60)
    assert runs == expected_runs


def test_the_newest_version_is_written():
    assert json.loads(LAP.encode(Lap(5, "wet"))) == json.loads(file(3, wall_seconds=5, note="wet"))


def test_a_field_that_a_later_release_added_is_ignored():
    assert LAP.decode(file(3, wall_seconds=5, note="wet", driver="Ada")) == Lap(5, "wet")


def test_a_newer_file_is_refused_with_both_versions():
    with pytest.raises(NewerVersion, match=r"has version 4, .* reads 3"):
        LAP.decode(file(4, wall_seconds=5))


DAMAGED = {
    "empty": ("", "is empty"),
    "torn": (file(3, wall_seconds=5)[:-3], "is torn"),
    "a list": ("[]", "not in the format test.lap"),
    "another format": (file(3, wall_seconds=5, format="test.race"), "not in the format test.lap"),
    "version 0": (file(0, seconds=5), "not in the format"),
    "a version as text": (file("3", wall_seconds=5), "not in the format"),
    "a version as a flag": (file(True, minutes=5), "not in the format"),
    "a later field in version 1": (file(1, seconds=5), "lacks what version 1 should hold"),
    "an earlier field in version 2": (file(2, minutes=5), "lacks what version 2 should hold"),
    "an earlier field in version 3": (file(3, seconds=5), "the field wall_seconds is missing"),
    "a type that breaks a migration": (file(1, minutes=None), "lacks what version 1 should hold"),
    "a type that passes a migration": (file(2, seconds="five"), "wall_seconds is 'five'"),
    "negative": (file(1, minutes=-1), "wall_seconds is -60"),
    "not a number": (file(3, wall_seconds=float("nan")), "wall_seconds is nan"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_refused_with_the_reason(damage):
    text, reason = DAMAGED[damage]
    with pytest.raises(Unreadable, match=reason) as refusal:
        LAP.decode(text)
    assert not isinstance(refusal.value, NewerVersion)
