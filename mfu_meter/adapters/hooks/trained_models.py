"""The models that are watched and the optimizers that are known, and which of the models those train."""

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mfu_meter.core.hooked_model import HookedModel


class TrainedModels:
    """It keeps no model or optimizer alive."""

    def __init__(self) -> None:
        self.hooked: list[HookedModel] = []
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.main: HookedModel | None = None  # the first model that is trained

    @property
    def in_eval_mode(self) -> bool:
        if self.main is not None and self.main.in_train_mode:  # the usual answer, at a third of the cost
            return False
        return not any(each.in_train_mode for each in self.hooked if each.is_trained)

    def watch(self, model: nn.Module) -> HookedModel:
        self.hooked = [
            *(each for each in self.hooked if each.model() is not None),
            new := HookedModel(model),
        ]
        self._mark_trained()
        return new

    def add_optimizer(self, optimizer: Any) -> Optimizer | None:
        """The torch optimizer behind it, if that is new."""
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Fabric and Accelerate wrap it
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer) or optimizer in self.optimizers:
            return None
        self.optimizers.add(optimizer)
        self._mark_trained()
        return optimizer

    def weights(self) -> list[list[nn.Parameter]]:
        """For each trained model, the weights that an optimizer updates."""
        updated = self._updated_ids()
        models = [model for each in self.hooked if each.is_trained and (model := each.model()) is not None]
        return [
            [weight for weight in model.parameters() if id(weight) in updated and weight.requires_grad]
            or [weight for weight in model.parameters() if weight.requires_grad]
            for model in models
        ]

    def _updated_ids(self) -> set[int]:
        return {id(p) for each in self.optimizers for group in each.param_groups for p in group["params"]}

    def _mark_trained(self) -> None:
        updated = self._updated_ids()
        weights = [
            list(model.parameters()) if (model := each.model()) is not None else [] for each in self.hooked
        ]
        trained = [any(id(weight) in updated for weight in own) for own in weights]
        if not any(trained):  # no optimizer was given, or it holds copies of the weights
            trained = [any(weight.requires_grad for weight in own) for own in weights]
        for hooked, is_trained in zip(self.hooked, trained, strict=True):
            hooked.is_trained = is_trained or not any(trained)
        self.main = next((hooked for hooked in self.hooked if hooked.is_trained), None)
