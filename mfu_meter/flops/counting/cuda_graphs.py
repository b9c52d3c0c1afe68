"""Follows the CUDA graphs that a program captures, and tells the meters what each replay does.

Those of `torch.compile` are left alone, since a compiled region is counted from a copy of its own graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.flops.counting import fingerprint, graphs
from mfu_meter.flops.counting.captures import Capture, CaptureCounter
from mfu_meter.flops.formulas import custom
from mfu_meter.flops.models import Models
from mfu_meter.torch_glue import events, mode_stack, private
from mfu_meter.torch_glue.patches import Arguments, Shared, patch

_WHOLE_BACKWARD = Arguments((), {"accumulate_grad": True})


@dataclass
class Watcher:
    """While there is one, captures are counted. Its methods are called on the thread that captures or replays."""

    attention: str
    models: Models
    problems: Problems

    def capture_begins(self, capture: Capture, until: Cleanup) -> None:
        """`until` is run once the capture has ended, however it does."""

    def replay_begins(self, capture: Capture) -> Callable[[], None] | None:
        """It may return what to call once the replay is over."""
        return None

    def replayed(self, capture: Capture) -> None:
        pass


# None for a graph that belongs to a compiled region.
_captures: weakref.WeakKeyDictionary[Any, Capture | None] = weakref.WeakKeyDictionary()
_open: dict[int, Cleanup] = {}  # by the id of the graph that is being captured
# Each user is called with the capture before a replay, and may return what to call after it.
replays = Shared(lambda until: None)


def _begin(graph: object) -> None:
    _captures.pop(graph, None)
    until = _open[id(graph)] = Cleanup()
    events.keep_others_from_asking(until)
    if private.is_inside_compiler(_getframe()):
        return
    capture = _captures[graph] = Capture()
    events.open_captures.use(until, capture)
    for watcher in watchers.users:
        with watcher.problems.guard("following a CUDA graph's capture"):
            watcher.capture_begins(capture, until)
    if mode_stack.can_change() and not private.moved(private.NEEDED_TO_COUNT):
        with_models_last = sorted(watchers.users, key=lambda each: each.models.are_alive)
        for watcher in {each.attention: each for each in with_models_last}.values():
            with watcher.problems.guard("counting a CUDA graph's capture"):
                _count(capture, watcher, until)


def _count(capture: Capture, watcher: Watcher, until: Cleanup) -> None:
    counter, has_started = CaptureCounter(watcher.attention, watcher.models, capture), False

    def add_up() -> None:
        with watcher.problems.guard("counting a CUDA graph's capture"):
            if has_started and not counter.was_interrupted:
                counter.total()
        for doing, error in counter.failures:
            watcher.problems.failed(doing, error)

    until.add(add_up)
    until.add(counter.stop)
    counter.watch_loop(until)
    counter.start()
    has_started = True


def _end(graph: object) -> None:
    if until := _open.get(id(graph)):
        try:
            until.run()
        finally:
            _open.pop(id(graph), None)


def _beginning(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_begin(graph: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            _begin(graph)
            return original(graph, *args, **kwargs)
        except BaseException:
            _end(graph)
            raise

    return private.never_compiled(capture_begin)


def _ending(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_end(graph: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            _end(graph)

    return private.never_compiled(capture_end)


def _replaying(original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(graph: object, /, *args: Any, **kwargs: Any) -> Any:
        capture = None if private.is_compiling() or not watchers.users else _capture_of(graph)
        if capture is None:
            return original(graph, *args, **kwargs)
        wholes = [watcher.replay_begins(capture) for watcher in watchers.users]
        passes = [listener(capture) for listener in replays.users]
        try:
            result = original(graph, *args, **kwargs)
            _credit(capture)
        finally:
            for call in filter(None, passes):
                call()
        _announce(capture)
        for call in filter(None, wholes):
            call()
        return result

    return private.never_compiled(replay)


def _capture_of(graph: object) -> Capture | None:
    try:
        return _captures[graph]
    except KeyError:  # its capture was not counted
        found = _captures[graph] = None if graphs.is_running_a_copy() else Capture()
        return found


def _credit(capture: Capture) -> None:
    fingerprint.thread_offset().value += capture.tag
    for counter in custom.counters_here():
        counter.add_replay(capture.counts.get(counter.attention), has_backward=capture.has_backward)
    for watcher in watchers.users:
        watcher.replayed(capture)


def _announce(capture: Capture) -> None:
    """Tell of the backward pass and the updates that the replay has just launched, as torch would have."""
    if capture.accumulates:
        for _, left in events.backward.users:
            left(_WHOLE_BACKWARD, False)
    for optimizer in capture.updates:
        events.announce_update(optimizer and optimizer())


def _watch(until: Cleanup) -> None:
    until.add(_captures.clear)  # a graph could be captured anew while nobody watches
    for kind in private.graph_classes():
        patch(until, kind, "capture_begin", _beginning)
        patch(until, kind, "capture_end", _ending)
        patch(until, kind, "replay", _replaying)
    until.add(_end_all)


def _end_all() -> None:
    """The last meter has closed in the middle of a capture, whose end would go unseen."""
    while _open:
        _open.popitem()[1].run()


watchers = Shared(_watch)
