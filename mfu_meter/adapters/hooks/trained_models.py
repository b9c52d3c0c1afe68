"""The models that are watched and the optimizers that are known, and which of the models those train."""

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.hooked_model import HookedModel


class TrainedModels:
    """It keeps no model or optimizer alive."""

    def __init__(self) -> None:
        self.watched: list[HookedModel] = []
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.main: HookedModel | None = None  # the first model that is trained

    @property
    def in_eval_mode(self) -> bool:
        return not any(each.in_train_mode for each in self.watched if each.is_trained)

    def watch(self, model: nn.Module) -> HookedModel:
        self.watched = [
            *(each for each in self.watched if each.model() is not None),
            new := HookedModel(model),
        ]
        self._find()
        return new

    def add_optimizer(self, optimizer: Any) -> Optimizer | None:
        """The torch optimizer behind it, if that is new."""
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Fabric and Accelerate wrap it
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer) or optimizer in self.optimizers:
            return None
        self.optimizers.add(optimizer)
        self._find()
        return optimizer

    def weights(self) -> list[list[nn.Parameter]]:
        """Those that are trained, of each model that is."""
        updated = self._updated_ids()
        models = [model for each in self.watched if each.is_trained and (model := each.model()) is not None]
        return [
            [weight for weight in model.parameters() if id(weight) in updated and weight.requires_grad]
            or [weight for weight in model.parameters() if weight.requires_grad]
            for model in models
        ]

    def _updated_ids(self) -> set[int]:
        return {id(p) for each in self.optimizers for group in each.param_groups for p in group["params"]}

    def _find(self) -> None:
        updated = self._updated_ids()
        weights = [
            list(model.parameters()) if (model := each.model()) is not None else [] for each in self.watched
        ]
        trained = [any(id(weight) in updated for weight in own) for own in weights]
        if not any(trained):  # no optimizer was given, or it holds copies of the weights
            trained = [any(weight.requires_grad for weight in own) for own in weights]
        for watched, is_trained in zip(self.watched, trained, strict=True):
            watched.is_trained = is_trained or not any(trained)
        self.main = next((watched for watched in self.watched if watched.is_trained), None)
