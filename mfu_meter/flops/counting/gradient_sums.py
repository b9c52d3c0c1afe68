"""Lets autograd add up a shared tensor's gradients in place, as it does when no step is counted.

Under any dispatch mode it makes a new tensor for each sum. For a tied embedding that is one more copy at the step's
peak, and for a weight that is sliced in a loop it scatters the heap. So counters are taken off while it adds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private

_Input = tuple[Any, int]  # an autograd node, and which of its inputs


def add_in_place(until: Cleanup, outputs: Sequence[Any], added: Callable[[Tensor], None]) -> None:
    """For a backward pass from `outputs` that is about to begin. `added` is told of each sum that goes unseen."""
    shared: dict[Any, list[tuple[int, set[int]]]] = defaultdict(list)
    for givers in _givers(outputs).values():
        filled: set[int] = set()  # the backward passes in which this input has had its first gradient
        for node, position in givers if len(givers) > 1 else ():
            shared[node].append((position, filled))
    for node, positions in shared.items():
        # A hook keeps a node's own gradients alive while it runs, and a compiled backward frees them early.
        if node.name() != private.COMPILED_BACKWARD:
            until.add(node.register_hook(partial(_after_node, positions, added)).remove)


def _givers(outputs: Sequence[Any]) -> dict[_Input, list[tuple[Any, int]]]:
    """For each input, the nodes that give it a gradient, each with that gradient's position among its own."""
    givers: dict[_Input, list[tuple[Any, int]]] = defaultdict(list)
    pending = private.root_nodes(outputs)
    seen = set(pending)
    while pending and len(seen) < private.MOST_TOUCHED_NODES:
        node = pending.pop()
        for position, (following, index) in enumerate(node.next_functions):
            if following is not None:
                givers[following, index].append((node, position))
                if following not in seen:
                    seen.add(following)
                    pending.append(following)
    return givers


@private.never_compiled
def _after_node(
    positions: list[tuple[int, set[int]]],
    added: Callable[[Tensor], None],
    gradients: Sequence[Tensor | None],
    incoming: object,
) -> None:
    """Autograd adds next, and then puts the modes back."""
    for position, filled in positions:
        if (gradient := gradients[position]) is not None:
            if private.backward_number() in filled:
                added(gradient)
            filled.add(private.backward_number())
    private.restack(lambda modes: [mode for mode in modes if not isinstance(mode, private.UnwrappedMode)])
