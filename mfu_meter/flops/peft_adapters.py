"""Reads which of a model's PEFT adapters are on, as that changes a call's work. It imports no peft."""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

from torch import nn

_MODULE = "peft.tuners.tuners_utils"


class Adapters:
    """Of one model. PEFT switches all its layers together, so the first stands for the rest."""

    def __init__(self, model: nn.Module) -> None:
        kind = getattr(sys.modules.get(_MODULE), "BaseTunerLayer", None)
        layers = (each for each in model.modules() if isinstance(each, kind)) if kind else iter(())
        self.first_layer: weakref.ref[Any] | None = next(map(weakref.ref, layers), None)

    def state(self) -> Hashable:
        layer = None if self.first_layer is None else self.first_layer()
        return None if layer is None else (layer.disable_adapters, layer.merged, *layer.active_adapters)
