"""The optimizers that are known, and which weights the loop trains."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mfu_meter.flops.models import Models


class TrainedWeights:
    """It keeps no model or optimizer alive."""

    def __init__(self, models: Models) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._models = models

    def add_optimizer(self, optimizer: Any) -> Optimizer | None:
        """The torch optimizer behind it, if that is new."""
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Fabric and Accelerate wrap it
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer) or optimizer in self.optimizers:
            return None
        self.optimizers.add(optimizer)
        return optimizer

    def include_any_of(self, weights: Iterable[Tensor]) -> bool:
        wanted = set(map(id, weights))
        return not wanted.isdisjoint(self._updated_ids()) or any(
            id(weight) in wanted for own in self.by_model() for weight in own
        )

    def by_model(self) -> list[list[nn.Parameter]]:
        """With no optimizer, or one that holds copies, they are all that take a gradient. Failing that, all."""
        updated, weights = self._updated_ids(), [list(model.parameters()) for model in self._models.alive()]
        in_optimizers = [[each for each in own if id(each) in updated] for own in weights]
        for candidates in (in_optimizers, weights):
            if any(trained := [[each for each in own if each.requires_grad] for own in candidates]):
                return list(filter(None, trained))
        return weights

    def _updated_ids(self) -> set[int]:
        groups = (group for each in self.optimizers for group in each.param_groups)
        return {id(weight) for group in groups for weight in group["params"]}
