"""Gives each module of the user's models its row in the table of modules."""

from collections.abc import Iterator, Sequence
from sys import _getframe
from types import FrameType
from typing import NamedTuple

from torch import nn

from mfu_meter.base.breakdown import ROOT_NAME, ModuleKey
from mfu_meter.base.text import as_text
from mfu_meter.torch_glue import private

_Path = tuple[str, ...]
_MOST_WRAPPERS = 16


class TracedModule(NamedTuple):
    """A module as Dynamo noted it in a graph. The graph may since be running for another of its class."""

    source: str  # how the compiled function reached it, such as `L['self'].blocks.0.up`
    kind: str


class ModuleNames:
    """The models as they are when it is made. It knows modules by their ids, and so serves one step."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.keys: dict[int, ModuleKey] = {}  # a shared module has the key of the first place that holds it
        self._paths: dict[ModuleKey, _Path] = {}
        self.roots: list[ModuleKey] = []
        self._traced: dict[tuple[TracedModule, ModuleKey], ModuleKey | None] = {}
        # A model may be listed beside one that holds it.
        inner = {id(each) for model in models for each in model.modules() if each is not model}
        for model in models:
            if id(model) not in inner and id(model) not in self.keys:
                self.roots.append(self._add(model, self._path_of_root(model)))

    def running(self) -> Iterator[tuple[int, ModuleKey]]:
        """The id and key of each of these modules whose call is under way, from the innermost outward.

        In a backward pass, those that were called before it began are left out.
        """
        frame: FrameType | None = _getframe(1)
        while frame is not None and frame.f_code is not private.ENGINE_CODE:
            if (
                frame.f_code is private.MODULE_CALL_CODE
                and (module := id(frame.f_locals["self"])) in self.keys
            ):
                yield module, self.keys[module]
            frame = frame.f_back

    def innermost(self) -> ModuleKey | None:
        return next((key for _, key in self.running()), None) if self.keys else None

    def of_traced(self, stack: Sequence[TracedModule], caller: ModuleKey) -> ModuleKey:
        """The row of an op in a graph that `caller` ran. `stack` goes from the outermost module inward."""
        for traced in reversed(stack):
            if (traced, caller) not in self._traced:
                self._traced[traced, caller] = self._best_match(traced, caller)
            if key := self._traced[traced, caller]:
                return key
        return caller

    def _best_match(self, traced: TracedModule, caller: ModuleKey) -> ModuleKey | None:
        """Of the rows of its class, the one whose path ends most like its source. The caller's own come first."""
        words = [_folded(word) for word in private.names_in_source(traced.source)]
        inside = self._paths.get(caller, ())

        def likeness(key: ModuleKey) -> tuple[bool, int, int]:
            path = self._paths[key]
            pairs = zip(reversed(path), reversed(words), strict=False)
            shared = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(path), len(words)))
            return path[: len(inside)] == inside, shared, -len(path)

        return max((key for key in self._paths if key.kind == traced.kind), key=likeness, default=None)

    def _path_of_root(self, model: nn.Module) -> _Path:
        """The first model's modules go by their own names, and the others' by their model's class as well."""
        if not self.roots:
            return ()
        *_, bare = layers_of(model)
        name = type(bare).__name__
        is_taken = any(path[:1] == (name,) for path in self._paths.values())
        return (f"{name}#{len(self.roots) + 1}" if is_taken else name,)

    def _add(self, module: nn.Module, path: _Path) -> ModuleKey:
        *wrappers, bare = layers_of(module)
        is_new = id(bare) not in self.keys
        key = ModuleKey(as_text(".".join(path)) or ROOT_NAME, type(bare).__name__)
        key = self.keys.setdefault(id(bare), key)
        self.keys.update(dict.fromkeys(map(id, wrappers), key))
        if is_new:
            self._paths[key] = path
            for name, child in bare.named_children():
                self._add(child, (*path, _folded(name)))
        return key


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module, and then what it wraps, as DDP, a checkpoint wrapper and `torch.compile` do."""
    for _ in range(_MOST_WRAPPERS):  # a module may hold itself
        yield module
        children = dict(module.named_children())
        if len(children) != 1 or next(iter(children)) not in private.WRAPPER_NAMES:
            return
        (module,) = children.values()


def _folded(name: str) -> str:
    return "*" if name.isdecimal() else name
