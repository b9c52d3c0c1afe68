"""The cases of test_profiler.py. A mistake with torch's profiler is a crash, so each has a process of its own.

They are forked from this script, which has imported torch and has never profiled.
"""

import gc
import json
import logging
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.profiler import profile, record_function, schedule
from torch.utils.data import DataLoader

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.explain import capture, profiler
from mfu_meter.explain.profiler import LiveProfiler
from mfu_meter.lightning import MFUCallback
from mfu_meter.torch_glue import private_profiler
from tests.safety.test_interrupts import Interrupt, targets_in
from tests.support import lit
from tests.support.installed import differences_from, installed

CPU = torch.device("cpu")
MATMULS = 2  # in a step: the forward, and the weight's gradient
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Run(logging.Handler):
    """A small model in training, with a `LiveProfiler` and what it has said."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Linear(64, 64, bias=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.before, self.closing, self.said = installed(), Cleanup(), []
        self.live = LiveProfiler(Problems(strict=True))
        self.live.watch(self.closing)
        logging.getLogger("mfu_meter").addHandler(self)

    def emit(self, record):
        self.said.append(record.getMessage())

    def step(self):
        loss = self.model(torch.randn(8, 64)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def begin(self):
        assert self.live.start(CPU) and self.live.is_running
        return self.step()

    def finish(self, steps=1):
        self.live.stop(steps)
        self.live.wait(60)
        return self.live.profile

    def has_left_nothing(self):
        assert not self.live.is_running
        assert differences_from(self.before) == []
        assert "KINETO_LOG_LEVEL" not in os.environ and not list(Path("tmp").glob("mfu_meter*"))

    def has_given_up(self, reason="another torch profiler"):
        assert not self.live.start(CPU) and self.finish() is None and self.live.has_given_up
        assert len(self.said) == 1 and reason in self.said[0], self.said


def matmuls_in(theirs):
    events = theirs.events() if isinstance(theirs, profile) else theirs.function_events
    return sum(event.name == "aten::mm" for event in events)


def three_matmuls(make=profile):
    with make() as theirs:
        for _ in range(3):
            torch.ones(2, 2).mm(torch.ones(2, 2))
    return matmuls_in(theirs)


def in_thread(action):
    results = []
    (thread := threading.Thread(target=lambda: results.append(action()))).start()
    return thread, results


def traces_read():
    """The events of each trace that the reader is given from now on."""
    traces, read = [], profiler.profile_of

    def keeping(path):
        traces.append(json.loads(path.read_text())["traceEvents"])
        return read(path)

    profiler.profile_of = keeping
    return traces


def count(trace, name):
    return sum(event["name"] == name for event in trace)


@case
def captures_whole_steps_with_the_same_losses_and_in_silence():
    plain = Run()
    expected = [plain.step() for _ in range(4)]
    run, traces = Run(), traces_read()
    losses = [run.step(), run.begin(), run.step()]
    found = run.finish(2)
    assert [*losses, run.step()] == expected
    assert count(traces[0], "aten::mm") == 2 * MATMULS
    assert found.steps == 2 and not found.has_device and found.kernel_seconds["matmul"] > 0
    assert run.live.cost_seconds > 0 and not run.live.is_reading and run.said == []
    assert os.fstat(2).st_size == 0
    run.has_left_nothing()
    assert three_matmuls() == 3


@case
def starts_again_after_abandoning():
    run, traces = Run(), traces_read()
    run.begin()
    run.live.abandon()
    run.has_left_nothing()
    assert run.finish() is None
    run.begin()
    assert run.finish().steps == 1 and [count(trace, "aten::mm") for trace in traces] == [MATMULS]


@case
def compiles_no_new_graph():
    run, graphs = Run(), []

    def labelled(rows, forward=run.model.forward):
        with record_function("label"):
            hidden = forward(rows)
            torch._dynamo.graph_break()
            return hidden.relu()

    run.model = torch.compile(labelled, backend=lambda graph, inputs: (graphs.append(graph), graph)[1])
    run.step()
    compiled = len(graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        run.begin()
        assert run.finish() is not None
        run.step()
    assert len(graphs) == compiled > 0


@case
def yields_to_one_that_is_running():
    with profile() as theirs:
        run = Run()
        run.has_given_up()
        run.step()
    assert matmuls_in(theirs) == MATMULS


def beside_a_schedule(steps_before):
    """Theirs waits for a step, warms up for one, and records two."""
    counts = []
    plan = schedule(wait=1, warmup=1, active=2, repeat=1)
    with profile(schedule=plan, on_trace_ready=lambda theirs: counts.append(matmuls_in(theirs))) as theirs:
        run = Run()
        for index in range(5):
            if index == steps_before:
                Run().has_given_up()
            run.step()
            theirs.step()
    assert counts == [2 * MATMULS]


CASES["yields_to_one_that_is_waiting"] = partial(beside_a_schedule, 0)
CASES["yields_to_one_in_its_warm_up"] = partial(beside_a_schedule, 1)


def beside_a_prepared_one(hide):
    class Subclass(torch.autograd.profiler.profile):
        pass

    theirs = profile() if hide else Subclass(use_kineto=True)
    theirs.prepare_trace() if hide else theirs._prepare_trace()
    if hide:
        gc.freeze()
    (run := Run()).has_given_up()
    theirs.start_trace() if hide else theirs._start_trace()
    run.step()
    theirs.stop_trace() if hide else theirs.__exit__(None, None, None)
    assert matmuls_in(theirs) == MATMULS


CASES["yields_to_one_prepared_before_the_meter"] = partial(beside_a_prepared_one, False)
CASES["yields_to_one_that_gc_freeze_hides"] = partial(beside_a_prepared_one, True)


@case
def does_not_yield_to_one_that_has_finished():
    with profile(schedule=schedule(wait=0, warmup=0, active=1)) as theirs:
        (run := Run()).step()
    run.before = installed()
    run.begin()
    assert run.finish() is not None and matmuls_in(theirs) == MATMULS


@case
def yields_to_each_kind_that_starts_during_the_capture():
    for make in (profile, torch.autograd.profiler.profile, torch.autograd.profiler_legacy.profile):
        (run := Run()).begin()
        assert three_matmuls(make) == 3
        run.has_given_up()
        run.has_left_nothing()


@case
def yields_to_annotations():
    """`emit_itt` is `emit_nvtx` without the need for a GPU."""
    (run := Run()).begin()
    with torch.autograd.profiler.emit_itt():
        run.has_given_up()
        Run().has_given_up()
        run.step()
        assert torch._C._autograd._profiler_type().name == "ITT"
        assert torch.autograd.profiler._is_profiler_enabled
    run.has_left_nothing()


@case
def yields_to_one_that_starts_inside_a_range():
    """A range that outlives one recording and ends in another writes to the first one's freed memory."""
    (run := Run()).begin()
    labels = []
    for _ in range(20):  # spread over the recording's blocks, so that some of theirs are unmapped
        labels.append(record_function("label").__enter__())
        for _ in range(300):
            torch.ones(1)
    with profile() as theirs:
        for label in reversed(labels):
            label.__exit__(None, None, None)
        run.step()
    assert matmuls_in(theirs) == MATMULS


@case
def yields_to_one_that_starts_inside_backward():
    run, counts = Run(), []
    hook = run.model.weight.register_hook(lambda gradient: counts.append(three_matmuls()))
    assert run.live.start(CPU)
    run.step()
    hook.remove()
    run.has_given_up()
    run.has_left_nothing()
    assert counts == [3] and three_matmuls() == 3


@case
def yields_to_another_thread():
    capture._HANDOVER_SECONDS = 600  # however busy the machine is
    (run := Run()).begin()
    thread, counts = in_thread(three_matmuls)
    while thread.is_alive():
        run.step()
        thread.join(0.01)
    assert counts == [3]
    run.has_given_up()
    run.has_left_nothing()


@case
def yields_to_another_thread_for_which_training_waits():
    capture._HANDOVER_SECONDS = 0
    (run := Run()).begin()
    has_started, may_stop = threading.Event(), threading.Event()

    def watch_every_thread():
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        with profile(experimental_config=config) as theirs:
            has_started.set()
            may_stop.wait()
        return matmuls_in(theirs)

    thread, counts = in_thread(watch_every_thread)
    has_started.wait()
    run.step()
    run.has_given_up()
    run.step()
    may_stop.set()
    thread.join()
    run.step()
    assert counts == [2 * MATMULS]
    run.has_left_nothing()
    assert three_matmuls() == 3


@case
def yields_to_a_thread_that_profiles_itself_while_training_waits():
    capture._HANDOVER_SECONDS = 0
    (run := Run()).begin()
    thread, counts = in_thread(lambda: (three_matmuls(), three_matmuls()))
    thread.join()
    run.step()
    run.has_given_up()
    assert counts == [(3, 3)]
    run.has_left_nothing()
    assert three_matmuls() == 3


@case
def yields_to_nsys():
    os.environ["NSYS_PROFILING_SESSION_ID"] = "1"
    (run := Run()).has_given_up("Nsight Systems")
    run.has_left_nothing()


@case
def yields_to_another_meter():
    first, traces = Run(), traces_read()
    first.begin()
    Run().has_given_up("another meter")
    first.step()
    assert first.finish(2) is not None and count(traces[0], "aten::mm") == 2 * MATMULS
    first.has_left_nothing()


@case
def starts_and_stops_inside_hooks():
    """The optimizer's hooks run inside its own `record_function`."""
    run, traces = Run(), traces_read()
    for begin, end in [
        (run.model.register_forward_pre_hook, run.optimizer.register_step_post_hook),
        (run.optimizer.register_step_post_hook, run.model.register_forward_pre_hook),
    ]:
        hooks = [begin(lambda *call: run.live.start(CPU) and None)]
        if begin == run.optimizer.register_step_post_hook:
            run.step()
            hooks.pop().remove()
            run.step()
        hooks.append(end(lambda *call: run.live.stop(1)))
        run.step()
        for hook in hooks:
            hook.remove()
        run.live.wait(60)
        run.has_left_nothing()
    assert [count(trace, "aten::mm") for trace in traces] == [MATMULS] * 2
    assert [count(trace, "Optimizer.step#SGD.step") for trace in traces] == [1] * 2
    assert three_matmuls() == 3


@case
def a_stop_inside_backward_waits_for_its_end():
    run, starts = Run(), []
    hook = run.model.weight.register_hook(lambda gradient: starts.append(run.live.start(CPU)))
    run.step()
    hook.remove()
    assert starts == [False] and run.live.start(CPU)
    run.model.weight.register_hook(lambda gradient: run.live.stop(1))
    run.step()
    run.live.wait(60)
    assert run.live.profile.steps == 1
    run.has_left_nothing()


@case
def a_close_from_another_thread_ends_it_at_the_next_backward():
    (run := Run()).begin()
    in_thread(run.closing.run)[0].join()
    run.step()
    run.has_left_nothing()
    assert not run.live.start(CPU) and run.finish() is None and three_matmuls() == 3


@case
def it_ends_with_its_thread():
    assert three_matmuls() == 3
    run = Run()
    thread, losses = in_thread(run.begin)
    thread.join()
    assert len(losses) == 1
    run.has_left_nothing()
    assert three_matmuls() == 3


@case
def an_exception_inside_backward_leaves_nothing():
    for error in (ValueError, KeyboardInterrupt):
        (run := Run()).begin()
        run.model.weight.register_hook(mock.Mock(side_effect=error, spec=["__call__"]))
        with suppress(error):
            run.step()
            sys.exit("nothing was raised")
        run.closing.run()
        run.has_left_nothing()
    assert three_matmuls() == 3


@case
def ctrl_c_at_any_line_leaves_nothing():
    def whole(run):
        run.begin()
        run.live.stop(1)

    # These two take most of the time, and change nothing.
    gc.get_referrers = lambda *classes: []
    profiler._profile_in = lambda result: profiler.Profile(1, 1, 0, 0, 0, 0, "compute-bound")
    whole(Run())
    targets = [
        each for each in targets_in(partial(whole, Run())) if each[0][0] in ("capture.py", "profiler.py")
    ]
    assert len(targets) > 80
    for target in targets:
        Interrupt(target).during(partial(whole, run := Run()))
        run.closing.run()
        assert differences_from(run.before) == [] and not capture._under_way, target
    assert three_matmuls() == 3


@case
def a_collective_that_may_outlive_the_capture_is_not_recorded():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    run, traces = Run(), traces_read()
    run.begin()
    torch.distributed.all_reduce(torch.ones(1))
    torch.distributed.broadcast(torch.ones(1), 0, async_op=True).wait()
    run.step()
    run.finish(2)
    assert [count(traces[0], name) for name in ("gloo:all_reduce", "gloo:broadcast")] == [1, 0]
    assert count(traces[0], "aten::mm") == 2 * MATMULS
    run.has_left_nothing()


class Workers(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return private_profiler.is_profiling()


def is_a_worker_profiled():
    return next(iter(DataLoader(Workers(), None, sampler=[0], num_workers=1, multiprocessing_context="fork")))


@case
def a_fork_drops_the_capture():
    (run := Run()).begin()
    assert not is_a_worker_profiled()
    run.has_left_nothing()
    assert run.finish() is None and not run.live.has_given_up
    run.begin()
    thread, answers = in_thread(is_a_worker_profiled)  # a child of that thread inherits no recording
    thread.join()
    assert answers == [False] and run.finish() is not None


@case
def exits_during_a_capture():
    Run().begin()
    sys.exit(0)


@case
def exits_while_a_daemon_thread_captures():
    run, has_begun = Run(), threading.Event()
    threading.Thread(
        target=lambda: (run.begin(), has_begun.set(), threading.Event().wait()), daemon=True
    ).start()
    has_begun.wait()
    run.closing.run()
    sys.exit(0)


@case
def exits_while_reading():
    is_reading = threading.Event()
    profiler.profile_of = lambda path: is_reading.set() or threading.Event().wait()
    (run := Run()).begin()
    run.live.stop(1)
    is_reading.wait()
    assert run.live.is_reading
    run.live.wait(0)
    assert list(Path("tmp").glob("mfu_meter*/trace.json")) and "had not been read" in run.said[0]
    sys.exit(0)


def fails_to_read(reason):
    (run := Run()).begin()
    assert run.finish() is None
    run.has_given_up(reason)
    run.has_left_nothing()
    assert os.fstat(2).st_size == 0


@case
def a_bad_disk_is_one_warning():
    with mock.patch.object(tempfile, "tempdir", "missing"):
        fails_to_read("FileNotFoundError")
    with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=2**20)):
        fails_to_read("has under 256 MiB free")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # the disk fills during the export
    fails_to_read("could not be saved and read")


@case
def the_size_of_the_trace_is_bounded():
    with mock.patch.object(profiler, "_MOST_TRACE_BYTES", 1000):
        fails_to_read("larger than")
    capture.MOST_NODES = 10  # a step has 4: the transpose, the matmul, the square and the mean
    (run := Run()).begin()
    assert run.live.has_room
    run.step()
    assert run.live.is_running and not run.live.has_room
    run.step()
    run.has_left_nothing()
    run.has_given_up("too large")


@case
def a_torch_that_has_moved_a_name_gets_no_profile():
    del torch._C._autograd._enable_record_function
    Run().has_given_up("has no torch._C._autograd._enable_record_function")


@case
def a_device_that_is_not_traced_gets_no_profile():
    run = Run()
    assert not run.live.start(torch.device("meta"))
    run.has_given_up("cannot trace")
    (run := Run()).begin()
    run.live._has_device = True  # as when CUPTI refuses, and only the host's ops are recorded
    assert run.finish() is None
    run.has_given_up("no kernel")


def fit(**options):
    """The profile, the warnings and the weights after twelve of Lightning's steps."""
    run, callback = Run(), MFUCallback(explain="profile", peak_flops=1e12)
    lit.trainer(callback, **options).fit(module := lit.Lit(), lit.batches(12))
    run.has_left_nothing()
    return callback.meter._core.details().profile, run.said, module.layer.weight


@case
def captures_lightning_steps_in_whole_cycles():
    """Its steps begin and end inside the optimizer's range."""
    traces = traces_read()
    found, said, weight = fit(accumulate_grad_batches=2)
    assert (found.steps, said) == (4, []) and found.kernel_seconds["optimizer"] > 0
    assert count(traces[0], "aten::mm") == 4 * 3  # this model's input needs a gradient too
    assert count(traces[0], "aten::add_") == 2 + 2  # two updates, and two sums of gradients
    Run()  # which seeds
    lit.trainer(accumulate_grad_batches=2).fit(plain := lit.Lit(), lit.batches(12))
    assert torch.equal(weight, plain.layer.weight)


@case
def yields_to_lightnings_profiler():
    counts = []
    plan = schedule(wait=3, warmup=2, active=2, repeat=1)  # it warms up as the capture is due
    theirs = PyTorchProfiler(
        dirpath=".",
        filename="theirs",
        schedule=plan,
        on_trace_ready=lambda done: counts.append(matmuls_in(done)),
    )
    found, said, _ = fit(profiler=theirs)
    assert found is None and len(said) == 1 and "another torch profiler" in said[0]
    assert counts == [2 * 3]


def run_in_child(name):
    Path(name, "tmp").mkdir(parents=True)
    os.chdir(name)
    tempfile.tempdir = str(Path("tmp").resolve())
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    signal.alarm(300)
    try:
        CASES[name]()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    import torch._inductor.config  # once, since each of torch's profilers imports it

    torch.optim.SGD(nn.Linear(1, 1).parameters())  # which imports Dynamo
    statuses = {}
    for name in sys.argv[1:] or CASES:
        if not (child := os.fork()):
            run_in_child(name)
        statuses[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps(statuses))
