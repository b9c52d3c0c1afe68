from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch

from mfu_meter.flops.batches import device_of, padding_mask, samples_and_tokens, signature_of


def ids(rows=4, length=10):
    return torch.zeros(rows, length, dtype=torch.long)


def images(rows=4, side=8):
    return torch.zeros(rows, 3, side, side)


Pair = namedtuple("Pair", "x y")


@dataclass(slots=True)
class Fields:
    x: object
    y: object


class Slotted:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


CONTAINERS = {
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x, y],
    "dict": lambda x, y: {"x": x, "y": y},
    "mapping": lambda x, y: UserDict(x=x, y=y),
    "named tuple": Pair,
    "dataclass": Fields,
    "object": lambda x, y: SimpleNamespace(x=x, y=y),
    "slots": Slotted,
    "nested": lambda x, y: {"inputs": {"x": [x]}, "y": y, "epoch": 3, "note": "text", "nothing": None},
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_any_container_gives_its_shapes_samples_and_tokens(kind):
    batch = CONTAINERS[kind](ids(), torch.zeros(4))
    assert signature_of(batch) == ((4, 10), (4,))
    assert samples_and_tokens(batch) == (4, 40)


@pytest.mark.parametrize(
    ("batch", "samples", "tokens"),
    [
        (images(), 4, None),
        ((images(), torch.zeros(4, dtype=torch.long)), 4, None),
        ((images(), ids()), 4, None),
        ({"pixel_values": images(), "input_ids": ids()}, 4, 40),
        ({"attention_mask": ids(4, 12), "source": ids()}, 4, 40),
        ({"index": torch.arange(4), "features": torch.zeros(4, 7)}, 4, None),
        (([images(1, 5)[0], images(1, 6)[0]], [{"boxes": torch.zeros(7, 4)}] * 2), 2, None),
        (["some", "plain", "text"], 3, None),
        (numpy.zeros((4, 10), dtype=numpy.uint16), 4, 40),
        (torch.tensor(1.0), None, None),
        (None, None, None),
        ({}, None, None),
    ],
)
def test_samples_and_tokens(batch, samples, tokens):
    assert samples_and_tokens(batch) == (samples, tokens)


def test_a_jagged_batch_is_known_by_its_tokens():
    batch = torch.nested.nested_tensor([ids()[0], ids()[0, :3]], layout=torch.jagged)
    assert signature_of(batch) == ((13,),)
    assert samples_and_tokens(batch) == (2, 13)


def test_lists_of_token_ids_are_known_by_their_lengths():
    assert signature_of({"input_ids": [[1, 2, 3], [4, 5]]}) == ((3,), (2,))


def test_a_batch_that_holds_itself_or_a_model_is_read_quickly():
    batch = {"x": ids(), "model": torch.nn.Linear(2, 2)}
    batch.update({f"self {index}": batch for index in range(100)})
    assert signature_of(batch) == ((4, 10),)


def test_an_iterator_in_a_batch_is_not_consumed():
    source = iter([ids()])
    assert signature_of((source, images())) == ((4, 3, 8, 8),)
    assert next(source).shape == (4, 10)


def test_the_mask_and_the_device():
    batch = {"input_ids": ids().to("meta"), "attention_mask": (mask := ids())}
    assert padding_mask(batch) is mask and padding_mask(ids()) is None
    assert device_of(batch) == torch.device("meta") and device_of([]) is None


def test_pairs_flat_packs_and_graphs():
    short, long = torch.ones(4, 10, dtype=torch.long), torch.ones(4, 15, dtype=torch.long)
    assert samples_and_tokens({"chosen_input_ids": short, "rejected_input_ids": long}) == (4, 100)
    assert samples_and_tokens([{"input_ids": short}, {"input_ids": long}]) == (4, 100)
    assert samples_and_tokens({"input_ids": short, "decoder_input_ids": long}) == (4, 40)
    assert samples_and_tokens({"input_ids": short.flatten()}) == (None, 40)
    assert samples_and_tokens({"edge_index": long[:2], "x": torch.ones(7, 3)}) == (7, None)
