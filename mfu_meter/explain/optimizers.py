"""Notes what kind of optimizer a run has, so that advice on a slow one can fit it."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mfu_meter.base.breakdown import OptimizerKind
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.flops.models import Models
from mfu_meter.torch_glue import events, private

_MOST_UPDATES = 4  # that are looked at; enough for each of a loop's optimizers to have had one


class Optimizers:
    """It listens to the first few updates. `largest` is the one with the most weights, for any thread to read."""

    def __init__(self, models: Models, problems: Problems) -> None:
        self.largest: OptimizerKind | None = None
        self._models = models
        self._problems = problems
        self._weights = self._updates = 0
        self._listening = Cleanup()

    def watch(self, until: Cleanup) -> None:
        until.add(self._listening.run)
        events.updates.use(self._listening, self._after_update)

    def _after_update(self, optimizer: Optimizer | None) -> None:
        self._updates += 1
        if self._updates >= _MOST_UPDATES:
            self._listening.run()
        if optimizer is not None:
            with self._problems.guard("reading an optimizer"):
                private.without_function_modes(partial(self._read, optimizer))

    def _read(self, optimizer: Optimizer) -> None:
        groups = getattr(optimizer, "param_groups", [])  # a wrapper may have none
        sizes = {id(each): each.numel() for group in groups for each in group["params"] if each.requires_grad}
        if (weights := sum(sizes.values())) <= self._weights:
            return
        tables: set[int] = set()
        others: set[int] = set()
        for module in self._models.modules():
            is_dense_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) and not module.sparse
            (tables if is_dense_table else others).update(map(id, private.own_parameters(module)))
        # A table that a language model's head shares has a dense gradient whatever is done.
        in_tables = sum(sizes.get(table, 0) for table in tables - others)
        can_fuse = all(map(_can_fuse, groups))
        self._weights = weights
        self.largest = OptimizerKind(type(optimizer).__name__, can_fuse, in_tables / weights)


def _can_fuse(group: dict[str, Any]) -> bool:
    """Whether `fused=True` is a change that torch would accept, and that saves a pass over the weights."""
    if group.get("momentum") == group.get("weight_decay") == 0:  # plain SGD
        return False
    if "fused" not in group or any(map(group.get, ("fused", "foreach", "differentiable"))):
        return False
    gradients = (each.grad for each in group["params"] if each.is_leaf)
    return all(each is None or (each.is_floating_point() and not each.is_sparse) for each in gradients)
