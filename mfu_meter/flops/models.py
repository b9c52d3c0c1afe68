"""What the meter reads off the user's models. It keeps none of them alive."""

import itertools
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from mfu_meter.base.problems import log
from mfu_meter.flops.batch_amounts import Amounts, samples_and_tokens
from mfu_meter.flops.module_names import ModuleNames
from mfu_meter.torch_glue import private

_tags: dict[int, tuple[int, weakref.ref[nn.Module]]] = {}  # by id
_tags_made = itertools.count()


def as_models(value: object) -> list[nn.Module]:
    several = value.values() if isinstance(value, dict) else value
    models = [] if value is None else [value] if isinstance(value, nn.Module) else several
    if not isinstance(models, list | tuple | type({}.values())) or not all(
        isinstance(model, nn.Module) for model in models
    ):
        raise TypeError(f"model is a {type(value).__name__}; pass a torch.nn.Module, or a list of them")
    return list(models)


def tag_of(model: nn.Module) -> int:
    """A number for as long as it lives. Its id would pass to the next model that is made in its place."""
    if (key := id(model)) not in _tags:
        _tags[key] = next(_tags_made), weakref.ref(model, lambda _: _tags.pop(key, None))
    return _tags[key][0]


class Models:
    """The models that a meter was given or has found."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._roots = [weakref.ref(model) for model in models]
        self._owners: list[weakref.ref[nn.Module]] = []  # the modules that have parameters of their own
        self.take_sequences_first = False  # some of their layers do, as torch's own do by default

    def add(self, model: nn.Module) -> None:
        if not self.include_any_of([model]):
            self._roots = [weakref.ref(each) for each in (*self.alive(), model)]

    @property
    def are_alive(self) -> bool:
        return bool(self.alive())

    @property
    def are_on_meta(self) -> bool:
        return {each.device.type for model in self.alive() for each in model.parameters()} == {"meta"}

    def include_any_of(self, models: list[nn.Module]) -> bool:
        return any(model is own for own in self.alive() for model in models)

    def refresh(self) -> None:
        """Walking every module is slow, so those that own parameters are remembered."""
        modules = list(self.modules())
        self._owners = [weakref.ref(module) for module in modules if private.own_parameters(module)]
        self.take_sequences_first = any(vars(each).get("batch_first") is False for each in modules)

    def amounts_in(self, batch: object) -> Amounts:
        return samples_and_tokens(batch, may_be_sequence_first=self.take_sequences_first)

    def trainable(self) -> int:
        """A number that changes when a layer is frozen or unfrozen."""
        return hash(tuple([parameter.requires_grad for parameter in self._parameters()]))

    def names(self) -> ModuleNames:
        """Of no module, if a model's tree cannot be walked: its FLOPs do not depend on that."""
        try:
            return ModuleNames(self.alive())
        except Exception:
            log.debug("mfu_meter: a model's modules could not be named", exc_info=True)
            return ModuleNames([])

    def owner_of_any(self, tensors: Iterable[object]) -> nn.Module | None:
        """The first model that has one of these as a parameter."""
        wanted = set(map(id, tensors))
        return next(
            (each for each in self.alive() if not wanted.isdisjoint(map(id, each.parameters()))), None
        )

    def weight_bytes(self) -> int:
        weights = {
            id(each): each for model in self.alive() for each in model.parameters() if not is_lazy(each)
        }
        return sum(each.numel() * each.element_size() for each in weights.values())

    def largest_parameter(self) -> torch.Tensor | None:
        return max(self._parameters(), key=lambda parameter: parameter.numel(), default=None)

    def data_parallel_devices(self) -> set[torch.device]:
        """Where `nn.DataParallel` runs replicas, in threads that the counter cannot see."""
        return {
            torch.device(module.src_device_obj.type, index)
            for module in self.modules()
            if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
            for index in module.device_ids
        }

    def modules(self) -> Iterator[nn.Module]:
        return (module for model in self.alive() for module in model.modules())

    def alive(self) -> list[nn.Module]:
        return [model for root in self._roots if (model := root()) is not None]

    def _parameters(self) -> list[torch.Tensor]:
        return [
            parameter
            for owner in self._owners
            if (module := owner()) is not None
            for parameter in private.own_parameters(module)
            if parameter is not None
        ]
