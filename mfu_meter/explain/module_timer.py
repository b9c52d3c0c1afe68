"""Times one step by module, with a clock mark whenever the running module changes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from mfu_meter.base.breakdown import GRADIENT_SYNC, OUTSIDE, PIPELINE_BUBBLE, UPDATE, ModuleKey
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.explain.node_rows import NodeRows
from mfu_meter.flops.counting import graphs
from mfu_meter.flops.models import Models
from mfu_meter.timing.laps import Laps
from mfu_meter.torch_glue import events, module_calls, private
from mfu_meter.torch_glue.patches import Arguments

# Under a hook each call of a module takes one more frame, which a model that recurses may not have to spare.
_DEEPEST_CALLS = 32


class Lap(NamedTuple):
    row: ModuleKey
    is_backward: bool


class _Open(NamedTuple):
    """A module's call, a compiled call or a backward pass that has begun."""

    identity: int
    outer: Lap  # to go back to when it ends


class ModuleTimer:
    """It serves one step: `start`, then `stop`. Only `stop`, `void` and `give_up` may come from another thread.

    Its hooks act on the training thread, and on the thread that runs that one's backward passes. Whatever it
    cannot follow makes it void: it then does nothing more, and its laps must not be used.
    """

    def __init__(
        self,
        models: Models,
        laps: Laps[Lap],
        now: Callable[[], float],
        is_training_thread: Callable[[], bool],
    ) -> None:
        self.laps = laps
        self.compiled: set[ModuleKey] = set()  # the rows that ran a compiled region
        self.is_void = False
        self.failure: Exception | None = None
        self.hook_seconds = 0.0
        self._models = models
        self._names = models.names()
        self._now = now
        self._is_training_thread = is_training_thread
        self._nodes = NodeRows()
        self._lap = Lap(OUTSIDE, False)
        self._open: list[_Open] = []
        self._region: int | None = None  # the outermost compiled call that is under way
        self._is_paused = self._is_in_bubble = False
        self._update_began = 0  # the lap in which `optimizer.step` was last called
        self._module_hooks = self._hook(self._before_module), self._hook(self._after_module)
        self._cleanup, self._unhook_modules = Cleanup(), Cleanup()

    def start(self) -> None:
        """If this raises, `stop` still undoes the part that was done."""
        until = self._cleanup
        until.add(self._unhook_modules.run)
        try:
            events.backward.listen(until, self._hook(self._before_backward), self._hook(self._after_backward))
            module_calls.around_tracing(until, lambda has_begun: self.give_up())
        except AttributeError:  # torch's internals have moved, and the meter has warned of that
            self.is_void = True
            return
        events.update_starts.use(until, self._hook(self._before_update))
        events.updates.use(until, self._hook(self.note_update))
        graphs.runs.use(until, self._hook(self._before_graph))
        module_calls.compiled_calls.use(until, self._at_compiled_call)
        # Under `attach`, a step begins inside the model's call.
        region = module_calls.running_compiled_call()
        self._switch(self._lap)
        for module, key in reversed(list(self._names.running())) if region is None else ():
            self._enter(module, key)
        if region is None:
            module_calls.hook_all_modules(self._unhook_modules, *self._module_hooks)
        else:
            self._enter_region(id(region), next(iter(self._names.roots), OUTSIDE))

    def stop(self) -> None:
        """Undo `start`. It may be called more than once."""
        self.is_void = True
        self._cleanup.run()

    def finish(self, *, updated: bool) -> bool:
        """As the step ends, before `stop`. False if the laps must not be used."""
        if updated and self.laps.labels[-2:-1] != [Lap(UPDATE, False)]:
            self.note_update()  # the step is ending inside the update's hook
        return not self.is_void and self._region is None and self.laps.begin(None)

    def void(self) -> None:
        self.is_void = True

    def give_up(self) -> None:
        """Be void, and take the modules' hooks off at once. For any thread."""
        self.is_void = True
        self._unhook_modules.run()

    def set_paused(self, is_paused: bool, *, is_in_bubble: bool = False) -> None:
        """While another phase is open inside the step, its time is no module's. A pipeline's wait has its own row."""
        self._is_paused, self._is_in_bubble = is_paused, is_in_bubble
        self._switch(self._lap)

    def note_update(self, optimizer: object = None) -> None:
        if not self._open:
            self._rename_gap(Lap(UPDATE, False))
            self._switch(self._lap)

    def drop_gap(self) -> None:
        """The step turns out to have ended with its last backward pass or update."""
        self._rename_gap(None)

    def _hook(self, action: Callable[..., None]) -> Callable[..., None]:
        """`action` as a hook, which raises nothing of its own and returns nothing for torch to act on."""

        def hook(*args: Any) -> None:
            if private.is_compiling() or self.is_void or not self._is_training_thread():
                return
            try:
                started = self._now()
                action(*args)
                self.hook_seconds += self._now() - started
            except BaseException as error:
                self.is_void = True
                if not isinstance(error, Exception):
                    raise
                self.failure = error.with_traceback(None)  # which would keep the step's tensors alive

        return private.never_compiled(hook)

    def _switch(self, lap: Lap) -> None:
        self._lap = lap
        self._nodes.note(lap.row)
        label = Lap(PIPELINE_BUBBLE, False) if self._is_in_bubble else lap
        self.is_void |= not self.laps.begin(None if self._is_paused else label)

    def _enter(self, identity: int, row: ModuleKey) -> None:
        self._open.append(_Open(identity, self._lap))
        if row != self._lap.row:
            self._switch(Lap(row, self._lap.is_backward))

    def _leave(self, identity: int) -> None:
        if (
            self._open
            and self._open[-1].identity == identity
            and (outer := self._open.pop().outer) != self._lap
        ):
            self._switch(outer)

    def _before_module(self, module: nn.Module, *_: object) -> None:
        if key := self._names.keys.get(id(module)):
            self._enter(id(module), key)
            if len(self._open) > _DEEPEST_CALLS:
                self.give_up()

    def _after_module(self, module: nn.Module, *_: object) -> None:
        self._leave(id(module))

    @private.never_compiled
    def _at_compiled_call(self, frame: int) -> None:
        if self.is_void or not self._is_training_thread():
            self.is_void = True
        else:
            self._hook(self._cross_region)(frame)
        if self.is_void:  # whatever else has happened, compiled code must not meet the hooks
            self.give_up()

    def _cross_region(self, frame: int) -> None:
        if self._region is None:
            self._unhook_modules.run()
            self._enter_region(frame, self._lap.row)
        elif self._region == frame:
            self._region = None
            self.compiled.add(self._lap.row)
            self._leave(frame)
            module_calls.hook_all_modules(self._unhook_modules, *self._module_hooks)

    def _enter_region(self, frame: int, otherwise: ModuleKey) -> None:
        """A module whose `compile()` was called has no hook outside its region, and shows only on the stack."""
        self._region = frame
        self._enter(frame, self._names.innermost() or otherwise)

    def _before_update(self, optimizer: object) -> None:
        """What came before, such as a fetch or clipping, is not the optimizer's, unless it ran in a closure."""
        self._update_began = len(self.laps.labels)
        self._switch(self._lap)

    def _before_graph(self, graph: graphs.Graph, args: Sequence[Any]) -> None:
        """A compiled function that is in no module, and takes a model's weights, is that model's call."""
        is_unclaimed = self._region is not None and self._lap.row == OUTSIDE
        if is_unclaimed and (model := self._models.owner_of_any(args)) is not None:
            self._switch(Lap(self._names.keys.get(id(model), OUTSIDE), self._lap.is_backward))

    def _before_backward(self, call: Arguments) -> None:
        if private.autograd_is_compiled():  # it would trace the nodes' hooks, and compile again
            self.is_void = True
            return
        row = self._lap.row
        self._open.append(_Open(id(call), self._lap))
        self._nodes.note(row)
        if self._region is None:
            self.laps.begin(None)  # walking the graph is the meter's own time
            self._hook_nodes(call, is_outermost=not self._lap.is_backward and row == OUTSIDE)
        self._nodes.has_foreign_nodes |= private.creates_graph(call.args)
        self._switch(Lap(row, True))

    def _hook_nodes(self, call: Arguments, *, is_outermost: bool) -> None:
        borders = self._nodes.borders(call.args[0])
        if borders is None:
            self.is_void = True
            return
        hooks = {row: self._hook(partial(self._before_node, row)) for row in set(borders.entries.values())}
        for node, row in borders.entries.items():
            self._cleanup.add(node.register_prehook(hooks[row]).remove)
        if not is_outermost or borders.last is None:
            return
        after = self._hook(self._after_last_node)
        if private.function_of(borders.last) is None:
            self._cleanup.add(borders.last.register_hook(after).remove)
        else:  # a hook after a compiled graph would keep its incoming gradients alive all through it
            queue = self._hook(lambda gradients: private.at_end_of_backward(after))
            self._cleanup.add(borders.last.register_prehook(queue).remove)

    def _before_node(self, row: ModuleKey, gradients: object) -> None:
        if self._lap.is_backward and row != self._lap.row:
            self._switch(Lap(row, True))

    def _after_last_node(self, *gradients: object) -> None:
        if self._lap.is_backward:
            self._switch(Lap(GRADIENT_SYNC, True))

    def _after_backward(self, call: Arguments, has_raised: bool) -> None:
        self.is_void |= has_raised
        self._leave(id(call))

    def _rename_gap(self, label: Lap | None) -> None:
        """The time outside any module since the last module or backward pass."""
        labels = self.laps.labels
        for index in reversed(range(self._update_began, len(labels))):
            if labels[index] == Lap(OUTSIDE, False):
                labels[index] = label
            elif labels[index] is not None:
                break
