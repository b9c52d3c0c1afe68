from itertools import permutations
from types import SimpleNamespace

import pytest

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue.patches import patch


def patched(owner, letter):
    patch(cleanup := Cleanup(), owner, "call", adding(letter))
    return cleanup.run


def adding(letter):
    return lambda original: lambda: original() + letter


@pytest.mark.parametrize("order", list(permutations("abc")))
def test_patches_are_undone_in_any_order(order):
    owner = SimpleNamespace(call=(original := lambda: ""))
    undo, left = {letter: patched(owner, letter) for letter in "abc"}, "abc"
    for letter in order:
        assert owner.call() == left
        undo[letter]()
        left = left.replace(letter, "")
    assert owner.call is original


def test_someone_elses_patch_on_top_survives():
    owner = SimpleNamespace(call=lambda: "")
    undo = patched(owner, "a")
    owner.call = theirs = adding("b")(owner.call)
    undo()
    assert owner.call is theirs
