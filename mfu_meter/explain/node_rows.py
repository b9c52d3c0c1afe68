"""Finds the autograd nodes at which a backward pass goes from one module's work to another's."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from threading import get_ident
from typing import Any, NamedTuple

from mfu_meter.base.breakdown import OUTSIDE, ModuleKey
from mfu_meter.torch_glue import private


class Borders(NamedTuple):
    entries: dict[Any, ModuleKey]  # each node that may be the first of a module's to run
    last: Any  # the node that runs last, or None


class NodeRows:
    """Notes which row was running as each node was made. One thread at a time uses it.

    Each thread numbers its nodes from zero, so the notes are kept by thread. A pass's nodes are from the thread
    that starts it, unless an earlier pass had `create_graph` and made some on a device's thread.
    """

    def __init__(self) -> None:
        self.has_foreign_nodes = False
        # By thread: the node number at which each stretch of one row began, and that row.
        self._numbers: dict[int, list[int]] = defaultdict(list)
        self._rows: dict[int, list[ModuleKey]] = defaultdict(list)

    def note(self, row: ModuleKey) -> None:
        thread = get_ident()
        self._numbers[thread].append(private.next_node_number())
        self._rows[thread].append(row)

    def borders(self, outputs: Iterable[Any]) -> Borders | None:
        """For a pass from `outputs`, which are tensors or gradient edges.

        None if the graph is too large, or a node's thread cannot be told.
        """
        stretches = {node: self._stretch_of(node) for node in private.root_nodes(outputs)}
        pending, entries = list(stretches), set(stretches)
        while pending:
            if len(stretches) > private.MOST_TOUCHED_NODES:
                return None
            node = pending.pop()
            for source, _ in node.next_functions:
                if source is None or hasattr(source, "variable"):  # a leaf's node goes with the one before it
                    continue
                if source not in stretches:
                    stretches[source] = self._stretch_of(source)
                    pending.append(source)
                if stretches[source] != stretches[node]:
                    entries.add(source)
        known = {node: stretch for node, stretch in stretches.items() if stretch is not None}
        if len(known) < len(stretches):
            return None
        rows = {node: self._row_of(*known[node]) for node in entries}
        # Of the nodes that are ready, autograd runs the newest first.
        return Borders(rows, min(known, key=private.node_number, default=None))

    def _stretch_of(self, node: Any) -> tuple[int, int] | None:
        """The thread that made it, and its place in that thread's notes: 0 if it is older than all of them."""
        number, thread = private.node_number(node), get_ident()
        if self.has_foreign_nodes:
            ends = {other: numbers[-1] for other, numbers in self._numbers.items()}
            makers = [other for other, end in ends.items() if self._numbers[other][0] <= number < end]
            if len(makers) > 1:
                return None
            thread = makers[0] if makers else thread
        return thread, bisect_right(self._numbers.get(thread, ()), number)

    def _row_of(self, thread: int, place: int) -> ModuleKey:
        return self._rows[thread][place - 1] if place else OUTSIDE
