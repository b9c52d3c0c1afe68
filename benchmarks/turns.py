"""Runs loops in forked processes that take turns on one core, so that all of them meet the same load."""

import multiprocessing
import os
import time
from unittest import mock

from mfu_meter.flops.estimating.planner import Planner

STEPS_IN_A_TURN = 50


def leaving_out(seconds):
    """The meter's recounts get a share of wall time, and the `seconds()` of other loops' turns must not add to that."""
    check_up = Planner.check_up

    def without_other_turns(planner, step):
        with mock.patch.object(planner, "_now", return_value=time.monotonic() - seconds()):
            check_up(planner, step)

    return mock.patch.object(Planner, "check_up", without_other_turns)


class Turn:
    """A loop calls `step` after each of its steps. Its thread's time goes to the parent at the end of each turn."""

    def __init__(self, parent):
        self.parent, self.steps, self.waited = parent, 0, 0.0
        leaving_out(lambda: self.waited).start()
        self.wait()

    def wait(self):
        began = time.perf_counter()
        self.parent.recv()
        self.waited += time.perf_counter() - began
        self.began = time.thread_time()

    def step(self):
        self.steps += 1
        if self.steps % STEPS_IN_A_TURN == 0:
            self.parent.send(time.thread_time() - self.began)
            self.wait()


def take_turns(loops, turns):
    """For each loop by name, the seconds of each turn. The first has the loop's set-up, and one more its closing."""

    def run(loop, parent):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        loop(turn := Turn(parent), turns * STEPS_IN_A_TURN)
        parent.send(time.thread_time() - turn.began)

    context, children, seconds = multiprocessing.get_context("fork"), {}, {name: [] for name in loops}
    for name, loop in loops.items():
        children[name], parent = context.Pipe()
        context.Process(target=run, args=(loop, parent), daemon=True).start()
        parent.close()
    names = list(loops)
    for number in range(turns + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            children[name].send(None)
            seconds[name].append(children[name].recv())
    for child in multiprocessing.active_children():
        child.join()
    return seconds
