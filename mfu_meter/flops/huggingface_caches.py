"""Reads the lengths of a transformers cache. It imports no transformers, and knows a cache by its methods."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

# Where the first layer of each sort is, by its class and its window. A model may mix full and sliding layers.
Layers = dict[Any, int]


class _QueryLength(int):
    """Older releases want the positions instead, and most read only their shape."""

    @property
    def shape(self) -> tuple[int]:
        return (int(self),)


_ONE = _QueryLength(1)


def is_cache(value: object) -> bool:
    return _is_cache_class(type(value))  # type: ignore[arg-type]


@lru_cache(256)
def _is_cache_class(kind: type) -> bool:
    return hasattr(kind, "get_mask_sizes") or hasattr(kind, "get_usable_length")  # the latter before 4.53


def layers_of(cache: Any) -> Sequence[Any]:
    """An encoder-decoder's cache of the encoder is left out, as the encoder's output has that length."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", None)
    return _stand_ins(cache) if layers is None else layers


def unlike_layers(layers: Sequence[Any]) -> Layers:
    """Recurrent layers are left out, since their state has no length."""
    found: Layers = {}
    for index, layer in enumerate(layers):
        if is_cache(layer):
            found.setdefault((type(layer), getattr(layer, "sliding_window", None)), index)
    return found


def keys_attended_to(layers: Sequence[Any], unlike: Layers, query_length: int) -> list[int]:
    """Not `get_seq_length`, which knows nothing of windows, and for a static cache is a tensor on the device."""
    query, keys = _ONE if query_length == 1 else _QueryLength(query_length), []
    for index in unlike.values():
        try:
            length = layers[index].get_mask_sizes(query)[0]
        except TypeError:  # some of version 4's layers
            length = _size_reader(layers[index])(query)[0]
        if isinstance(length, int):
            keys.append(int(length))
    return keys


# The rest is for version 4. Its rules for the number of keys are those of each cache's `update`.


def _size_reader(layer: Any) -> Callable[[int], tuple[Any, ...]]:
    """From 4.54 to 4.56, a sliding layer's `get_mask_sizes` wants real positions, which are on the device."""
    try:
        layer.get_mask_sizes(_ONE)
    except TypeError:
        if not layer.is_sliding:
            raise
        return partial(_sliding_sizes, layer)
    return layer.get_mask_sizes  # type: ignore[no-any-return]


def _sliding_sizes(layer: Any, queries: int) -> tuple[int]:
    if not layer.is_compileable:  # so it grows, up to its window
        return (min(layer.cumulative_length, layer.sliding_window - 1) + queries,)
    seen = layer.cumulative_length if type(layer).__name__ == "ChunkedSlidingLayer" else 0
    return (_keys_in_static_window(layer.max_cache_len, seen, queries),)


def _keys_in_static_window(window: int, seen: int, queries: int) -> int:
    """`seen` is 0 for a layer that lets a pass longer than its window attend only to itself."""
    return max(window, min(seen, window - 1) + queries)


class _StandIn:
    """For all the layers of one sort, in a cache that has no `layers`: any before 4.54, and some models' own."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache


class _Growing(_StandIn):
    def get_mask_sizes(self, queries: int) -> tuple[Any]:
        seen = self.cache.get_seq_length()
        limit = getattr(self.cache, "window_length", None)  # a `SinkCache`'s, which spares the first pass
        return (min(seen + queries, limit) if limit and seen else seen + queries,)


class _Static(_StandIn):
    def get_mask_sizes(self, queries: int) -> tuple[int]:
        return (_keys_in_static_window(self.cache.max_cache_len, 0, queries),)


class _HybridWindow(_StandIn):
    def get_mask_sizes(self, queries: int) -> tuple[int]:
        cache = self.cache
        if hasattr(cache, "cumulative_length"):  # a chunked one, which makes its tensors in the first pass
            return (_keys_in_static_window(cache.sliding_window, max(cache.cumulative_length), queries),)
        return (_keys_in_static_window(min(keys.shape[2] for keys in cache.key_cache), 0, queries),)


def _stand_ins(cache: Any) -> Sequence[_StandIn]:
    if not hasattr(cache, "key_cache"):
        return ()
    if not hasattr(cache, "max_cache_len"):
        return (_Growing(cache),)
    is_hybrid = not isinstance(getattr(cache, "is_sliding", False), bool)  # it then has a flag for each layer
    return (_Static(cache), _HybridWindow(cache)) if is_hybrid else (_Static(cache),)
