"""A model whose passes are watched, and the forward hooks that do it without staying in the model."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting.fingerprint import new_tag
from mfu_meter.flops.peft_adapters import Adapters
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import Shared, patch
from mfu_meter.torch_glue.private import is_compiling, tracing_state

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a call


class _ShortCut(Protocol):
    """It is offered each pass first, and says whether it has dealt with it."""

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool: ...
    def end(self) -> bool: ...


class PassListener(NamedTuple):
    before: Callable[[Arguments], None]
    after: Callable[[], None]
    raised: Callable[[], None]


class _Call(threading.local):
    # The outermost layer whose call is under way. It is an id, so as not to keep the model alive.
    layer: int | None = None
    last_raised = False


class HookedModel:
    """A model may be a wrapper, such as DDP, around another. Each such layer gets the hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        self.is_trained = False
        self.last_step = -1  # the number of the latest step that called it, under `attach`
        # What a pass adds to a step's fingerprint: without a gradient, and with one.
        self.tags = (new_tag(), new_tag())
        self.short_cut: _ShortCut | None = None
        self._call = _Call()
        # Evaluation often calls the bare model, past its wrappers.
        self._layers = [weakref.ref(model)]
        while (
            len(children := dict(model.named_children())) == 1
            and next(iter(children)) in private.WRAPPER_ATTRIBUTES
        ):
            (model,) = children.values()
            if any(layer() is model for layer in self._layers):  # `self.module = self` imitates a wrapper
                break
            self._layers.append(weakref.ref(model))
        self._hooks = Cleanup()
        self.put_hooks_on: Callable[[], None] = lambda: None

    @property
    def in_train_mode(self) -> bool:
        return bool(getattr(self._layers[-1](), "training", False))

    @cached_property
    def adapters(self) -> Adapters:
        """As of its first call."""
        model = self.model()
        return Adapters(nn.Module() if model is None else model)

    def state(self) -> tuple[bool, Hashable]:
        """What changes a call's work, besides its arguments."""
        adapters = self.adapters
        return getattr(self._layers[-1](), "training", False), adapters.first_layer and adapters.state()

    @property
    def is_being_called(self) -> bool:
        return self._call.layer is not None

    @property
    def last_pass_raised(self) -> bool:
        return self._call.last_raised

    def is_run_by(self, module: nn.Module) -> bool:
        """Whether that is this model, one of its wrappers, or a module that holds it."""
        return any(each is self._layers[-1]() for each in module.modules())

    def is_on_stack(self) -> bool:
        """Whether this thread is really inside its call. No hook tells of a call that Ctrl-C ended."""
        layers = {id(layer()) for layer in self._layers}
        return not layers.isdisjoint(map(id, private.modules_being_called()))

    def hook(self, until: Cleanup, loop: LoopState, listener: PassListener) -> None:
        def put_on() -> None:
            for layer in self._layers:
                if (module := layer()) is not None:
                    entering = _BeforePass(self, self._call, layer, loop, listener)
                    first = module.register_forward_pre_hook(entering, prepend=True, with_kwargs=True)
                    self._hooks.add(first.remove)
                    leaving = _AfterPass(self, self._call, layer, loop, listener)
                    self._hooks.add(module.register_forward_hook(leaving, always_call=True).remove)

        self.put_hooks_on = put_on
        until.add(self.take_hooks_off)
        put_on()

    def take_hooks_off(self) -> None:
        self._hooks.run()

    def keep_out_of_exports(self, until: Cleanup) -> None:
        _kept_out_of_exports.use(until, self)


@dataclass(slots=True, eq=False, repr=False)
class _Hook:
    """A forward hook that does nothing while Dynamo traces it, or on a copy of the model."""

    hooked: HookedModel
    call: _Call
    layer: weakref.ref[nn.Module]
    loop: LoopState
    listener: PassListener

    def __reduce__(self) -> tuple[Any, ...]:
        # For a class with a `__getstate__` of its own: a built-in that returns None, and needs no package.
        return partial, (sys.audit, "mfu_meter.hook")


class _BeforePass(_Hook):
    __slots__ = ()

    @private.never_compiled
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling() or self.loop.unhooked_thread == get_ident() or module is not self.layer():
            return
        call, short_cut = self.call, self.hooked.short_cut
        outer = call.layer
        if (outer is not None and outer != id(module)) or tracing_state():
            return
        if outer is None and short_cut is not None and short_cut.begin(args, kwargs):
            call.last_raised, call.layer = False, id(module)
        # A checkpoint runs the model again in backward, and cuts that call short by an exception.
        elif private.backward_number() == -1:
            call.last_raised, call.layer = outer is not None, id(module)
            self.listener.before((args, kwargs))


class _AfterPass(_Hook):
    __slots__ = ()

    @private.never_compiled
    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        if is_compiling() or self.call.layer != id(module) or self.loop.unhooked_thread == get_ident():
            return
        if module is not self.layer():
            return
        if output is None and _has_just_raised():
            self.listener.raised()
            return
        self.call.layer, short_cut = None, self.hooked.short_cut
        if short_cut is None or not short_cut.end():
            self.listener.after()


def _has_just_raised() -> bool:
    """For a forward hook: whether the module's call is handling an error, and not some caller of the module."""
    traceback = sys.exc_info()[2]
    return traceback is not None and traceback.tb_frame is sys._getframe(2)


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's arguments, as nearly as possible in the form that the loader gave them."""
    if kwargs:
        return (*args, kwargs) if args else kwargs
    return args[0] if len(args) == 1 else args


def _leaving_hooks_out(original: Callable[[nn.Module], dict[str, Any]]) -> Callable[..., Any]:
    return lambda module: private.without_hooks(original(module), lambda hook: isinstance(hook, _Hook))


def _with_hooks_lifted(original: Callable[..., Any]) -> Callable[..., Any]:
    depth = 0

    def lifted(*args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        models: tuple[HookedModel, ...] = () if depth else _kept_out_of_exports.users
        depth += 1
        try:
            for hooked in models:
                hooked.take_hooks_off()
            return original(*args, **kwargs)
        finally:
            depth -= 1
            for hooked in models:
                hooked.put_hooks_on()

    return lifted


def _keep_out_of_exports(until: Cleanup) -> None:
    """Copies and pickles leave the hooks behind. TorchScript and CUDA graphs refuse a model that has them."""
    patch(until, nn.Module, "__getstate__", _leaving_hooks_out)
    for owner in (torch.cuda, torch.cuda.graphs):
        patch(until, owner, "make_graphed_callables", _with_hooks_lifted)
    patch(until, *private.scripting_entry(), _with_hooks_lifted)


_kept_out_of_exports = Shared(_keep_out_of_exports)
