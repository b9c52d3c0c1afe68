"""All that the work of one call of a model depends on, read without touching a tensor's data.

That is more than a batch's shapes: a cache's length may be inside an object, or be a plain number.
"""

import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn

from mfu_meter.flops import huggingface_caches
from mfu_meter.torch_glue.private import is_any_autocast_on

_SEQUENCES = ("input_ids", "decoder_input_ids", "inputs_embeds", "decoder_inputs_embeds")
_ID_TYPES = (torch.int64, torch.int32)
_DEEPEST = 4  # levels of containers
_FEW_ITEMS = 4  # a longer list that comes with a single token is a cache's layers, and its two ends will do
_MOST_ITEMS = 128  # in all the containers of one call
_LONGEST_WORD = 32


class MainInput(NamedTuple):
    """A call's ids, or else its first tensor."""

    rows: int
    length: int | None = None  # of each, if they are sequences of tokens
    shape: tuple[int, ...] = ()


class CallShape(NamedTuple):
    form: tuple[Hashable, ...]  # what must be equal for two calls' sizes to be comparable
    sizes: tuple[int, ...]  # the first is the number of rows
    cached_keys: int | None  # the most that a layer attends to, if there is a transformers cache


class ModelCall(NamedTuple):
    """All that can be read off a call without counting it."""

    kind: str
    shape: CallShape
    samples: int | None
    tokens: int | None
    assumed_tokens: int = 0  # that it generates, if no sequence has ended


def main_input_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> MainInput | None:
    """None if no argument is a tensor with a dimension, or a dict or list that begins with one."""
    for name in _SEQUENCES if kwargs else ():
        if isinstance(found := kwargs.get(name), Tensor) and found.ndim > 1 and not found.is_nested:
            shape = found.shape
            return MainInput(shape[0], shape[1], shape)
    for value in args or kwargs.values():
        if isinstance(value, Tensor) and value.ndim and not value.is_nested:
            shape = value.shape
            return MainInput(
                shape[0], shape[1] if len(shape) == 2 and value.dtype in _ID_TYPES else None, shape
            )
    inner = args[0] if args else None
    if isinstance(inner, Mapping):
        return main_input_of((), inner)
    return main_input_of(inner[:1], {}) if type(inner) in (list, tuple) and inner else None


class ShapeReader:
    """It remembers which layers of the latest cache stand for the others, and keeps no cache alive."""

    def __init__(self) -> None:
        self._cache: weakref.ref[Any] | None = None
        self._cache_type: type | None = None
        self._layer_count = 0
        self._layers: huggingface_caches.Layers = {}
        # Of the call that is being read.
        self._form: list[Any] = []
        self._sizes: list[int] = []
        self._room = 0  # for items
        self._length: int | None = None  # its main input's
        self._cached_keys: int | None = None

    def read(
        self, caller: Hashable, main: MainInput | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> CallShape:
        """`caller` tells models apart."""
        self._form = [caller, is_any_autocast_on() and _autocast(), is_grad_enabled(), *kwargs]
        self._sizes = [main.rows if main else 0]
        self._length, self._cached_keys = main.length if main else None, None
        self._room = _MOST_ITEMS
        self._add((*args, *kwargs.values()), _DEEPEST)
        return CallShape(tuple(self._form), tuple(self._sizes), self._cached_keys)

    def _add(self, values: Iterable[Any], depth: int) -> None:
        form, sizes = self._form, self._sizes
        for value in values:
            kind = type(value)
            if kind is Tensor and not value.is_nested:
                shape = value.shape
                sizes += shape
                form.append(len(shape))
            elif value is None or kind is bool:
                form.append(f"{value}")  # as text, since True is equal to 1
            elif kind is int:
                sizes.append(value)
                form.append(int)
            elif kind is str:
                if depth == _DEEPEST and _is_word(value):
                    form.append(value)
            elif depth and kind is not float:
                form.append(kind)
                if kind is self._cache_type:
                    self._add_cache(value)
                else:
                    self._add_object(value, depth - 1)

    def _add_object(self, value: Any, depth: int) -> None:
        if huggingface_caches.is_cache(value):
            self._cache_type = type(value)
            self._add_cache(value)
        elif isinstance(value, Tensor) or hasattr(type(value), "__array_interface__"):
            shape = value.values().shape if getattr(value, "is_nested", False) else value.shape
            self._sizes += shape
            self._form.append(len(shape))
        elif isinstance(value, list | tuple):
            self._sizes.append(len(value))
            if value and not isinstance(value[0], int | float | str):
                is_layers = self._length == 1 and len(value) > _FEW_ITEMS
                self._add_items((value[0], value[-1]) if is_layers else value, depth)
        elif not isinstance(value, nn.Module | type):
            members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            self._add_items(members.values(), depth)

    def _add_items(self, values: Collection[Any], depth: int) -> None:
        """What there is no room for is left to the audits."""
        if taken := min(len(values), self._room):
            self._room -= taken
            self._add(islice(values, taken), depth)

    def _add_cache(self, cache: Any) -> None:
        layers = huggingface_caches.layers_of(cache)
        if self._cache is None or self._cache() is not cache or self._layer_count != len(layers):
            self._layers = huggingface_caches.unlike_layers(layers)
            self._cache, self._layer_count = weakref.ref(cache), len(layers)
        keys = huggingface_caches.keys_attended_to(layers, self._layers, self._length or 1)
        self._form += self._layers
        self._sizes += keys
        self._cached_keys = max(keys) if keys else 0


def _autocast() -> tuple[bool, bool]:
    return torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")


def _is_word(text: str) -> bool:
    """As a mode or a task is, which may select the work. A prompt or a request's id is none."""
    return len(text) <= _LONGEST_WORD and text.replace("_", "").replace("-", "").isalpha()
