"""Ctrl-C at each line of the meter in turn: the user's modes stay as they were, and nothing is left behind.

Each test tries two lines for each of `--loops`, drawn from a seed. With `--loops 2000` that is every line.
"""

import io
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import mfu_meter
from mfu_meter import Meter, attach
from mfu_meter.flops.formulas.masks import read_mask
from mfu_meter.torch_glue import private
from tests.safety.random_loops import Rounding
from tests.support.installed import differences_from, dispatcher, hooks_on, installed
from tests.support.language import decoder, ids
from tests.support.lin import FORWARD, LIN, layer, rows

PACKAGE = str(Path(mfu_meter.__file__).parent)
SAMPLING_FILES = {
    f"{name}.py"
    for name in [
        "explainer",
        "module_sampler",
        "module_timer",
        "module_calls",
        "node_rows",
        "laps",
        "recorder",
    ]
}


def is_entering_a_guard(frame):
    """No function can catch an interrupt before its `try`. There it is as at the top of torch's own `__exit__`."""
    return frame.f_code.co_name == "enter_or_exit" and frame.f_lineno <= frame.f_code.co_firstlineno + 2


class Interrupt:
    """Raises KeyboardInterrupt at one line of the package. With none given, it lists the lines that run."""

    def __init__(self, target=None):
        self.target, self.lines = target, {}

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event in ("call", "line") and not is_entering_a_guard(frame):
            line = frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno
            self.lines[line] = self.lines.get(line, 0) + 1
            if (line, self.lines[line]) == self.target:
                raise KeyboardInterrupt
        return self

    def during(self, action):
        sys.settrace(self)
        try:
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Loop:
    """Under `attach`, a step begins and ends inside the user's own mode and `inference_mode`."""

    def __init__(self, way):
        self.student, self.teacher, self.way = layer(), layer().requires_grad_(False), way
        self.optimizer = torch.optim.SGD(self.student.parameters(), lr=0)
        models, options = [self.student, self.teacher], {"peak_flops": 1e12}
        self.meter = Meter(models, **options) if way == "Meter" else attach(models, self.optimizer, **options)

    def steps(self, count=2):
        for index, x in enumerate(DataLoader([rows() for _ in range(count)], None), 1):
            with self.meter.step(x) if self.way == "Meter" else nullcontext():
                with Rounding(), torch.inference_mode():
                    self.teacher(x)
                Double.apply(self.student(x)).sum().backward()
                if index % 2 == 0:
                    self.optimizer.step()


def targets_in(action):
    """The first and the last time that each line runs."""
    (listing := Interrupt()).during(action)
    return sorted({(line, time) for line, times in listing.lines.items() for time in (1, times)})


@pytest.fixture
def some(request):
    most = 2 * request.config.getoption("--loops")
    return lambda targets: random.Random(0).sample(targets, min(most, len(targets)))


def is_rounded():
    with Rounding():
        return (torch.full((1, 1), 0.001) @ torch.ones(1, 1)).item() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_in_a_counted_step(way, some):
    with (first := Loop(way)).meter:
        first.steps()  # fills the caches
    with (second := Loop(way)).meter:
        targets = targets_in(second.steps)
    assert len(targets) > 500
    before, targets, right = installed(), some(targets), 0
    for target in targets:
        loop = Loop(way)
        Interrupt(target).during(loop.steps)
        assert is_rounded() and not any(isinstance(mode, Rounding) for mode in private.modes()), target
        loop.steps()
        earlier = loop.meter.snapshot()
        loop.steps()
        figures = loop.meter.snapshot()
        assert figures.steps - earlier.steps == 2, target
        is_right = figures.model_flops - earlier.model_flops == 2 * (LIN + FORWARD)
        assert is_right or not figures.flops_exact, target
        right += is_right
        loop.meter.close()
        assert differences_from(before) == [], target
    assert right >= 0.95 * len(targets)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_in_a_step_that_is_timed_by_module(way, some):
    def warm_loop():
        (loop := Loop(way)).steps()
        return loop

    with (first := warm_loop()).meter:
        targets = [each for each in targets_in(first.steps) if each[0][0] in SAMPLING_FILES]
    assert len(targets) > 200
    before = installed()
    for target in some(targets):
        loop = warm_loop()
        Interrupt(target).during(loop.steps)
        earlier = loop.meter.snapshot()
        loop.steps(4)
        assert loop.meter.snapshot().steps - earlier.steps >= 4, target
        assert installed()["module hooks"] == [way == "attach", 0, 0], target
        loop.meter.close()
        assert differences_from(before) == [], target


@pytest.mark.parametrize("were_on", [True, False])
def test_while_function_modes_are_off(were_on):
    seen = []

    def read():
        private.without_function_modes(lambda: seen.append(torch._C._is_torch_function_enabled()))

    with nullcontext() if were_on else torch._C.DisableTorchFunction():
        for target in targets_in(read):
            Interrupt(target).during(read)
            assert torch._C._is_torch_function_enabled() == were_on, target
    assert set(seen) == {False}


def test_while_a_mask_is_read():
    def read():
        assert read_mask(torch.eye(4, dtype=torch.bool), 4, 4).share == 1 / 4

    for target in targets_in(read):
        Interrupt(target).during(read)
        assert torch.is_grad_enabled(), target


def test_freeing_a_tensor_runs_no_python_in_which_an_interrupt_would_be_dropped():
    class Chain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin().cos().exp())
        backward = staticmethod(lambda ctx, gradient: gradient.sin().cos())

    called = set()
    with Meter(peak_flops=1e12) as meter, meter.step():
        sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_name))
        Chain.apply(rows()).sum().backward()
        sys.setprofile(None)
    assert "in_forward" in called and called.isdisjoint({"remove", "_remove", "__del__"})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_while_closing_in_the_middle_of_a_counted_step(some):
    def open_loop():
        (loop := Loop("attach")).student(rows()).sum().backward()
        assert dispatcher()["modes"]
        return loop

    before = installed()
    for target in some(targets_in(open_loop().meter.close)):
        loop = open_loop()
        Interrupt(target).during(loop.meter.close)
        loop.meter.close()  # as at exit
        assert (differences_from(before), hooks_on(loop.student, loop.teacher)) == ([], []), target


class Gathering:
    """Each round generates, calls the model once more without a gradient, and takes a step."""

    def __init__(self, way):
        self.model, self.way = decoder(num_hidden_layers=1), way
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        options = {"peak_flops": 1e12, "explain": "off"}
        self.meter = (
            attach(self.model, self.optimizer, **options) if way == "attach" else Meter(self.model, **options)
        )

    def round(self):
        meter, way, batch = self.meter, self.way, ids(2, 3)
        with meter.step(batch) if way == "inside" else nullcontext():
            with meter.rollout() if way != "attach" else nullcontext(), torch.inference_mode():
                self.model.generate(batch, max_new_tokens=2)
                self.model(batch)
            with meter.step(batch) if way == "beside" else nullcontext():
                self.model(batch).logits.sum().backward()
                self.optimizer.step()


ROLLOUT_FILES = {path.name for path in Path(PACKAGE, "core/rollouts").glob("*.py")} | {
    "no_grad.py",
    "judge.py",
    "passes.py",
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["beside", "inside", "attach"])
def test_in_a_rollout(way, request):
    with (first := Gathering(way)).meter:
        targets = [each for each in targets_in(first.round) if each[0][0] in ROLLOUT_FILES]
    assert len(targets) > 200
    before = installed()
    for target in random.Random(0).sample(
        targets, min(request.config.getoption("--loops") // 4, len(targets))
    ):
        loop = Gathering(way)
        Interrupt(target).during(loop.round)
        assert is_rounded(), target
        for _ in range(2):
            loop.round()
        earlier = loop.meter.snapshot()
        loop.round()
        figures = loop.meter.snapshot()
        assert (figures.steps - earlier.steps, figures.generated_tokens - earlier.generated_tokens) == (
            1,
            4,
        ), target
        assert private.modes() == [], target
        loop.meter.close()
        assert (differences_from(before), hooks_on(loop.model)) == ([], []), target
        assert "prepare_inputs_for_generation" not in vars(loop.model), target


class Saving(Interrupt):
    """Saves a checkpoint at one line of the package, as a signal's handler may."""

    def __init__(self, loop, target):
        super().__init__(target)
        self.loop = loop

    def __call__(self, frame, event, argument):
        try:
            return super().__call__(frame, event, argument)
        except KeyboardInterrupt:
            torch.save([self.loop.student.state_dict(), self.loop.meter.state_dict()], io.BytesIO())
            return self


@pytest.mark.slow
def test_a_save_at_any_line_leaves_the_meter_working(some):
    def warm_loop():
        (loop := Loop("attach")).steps(4)
        return loop

    with (first := warm_loop()).meter:
        targets = targets_in(first.steps)
    for target in some(targets):
        with (loop := warm_loop()).meter:
            Saving(loop, target).during(loop.steps)
            loop.steps(4)
        assert (loop.meter.snapshot().steps, loop.meter.snapshot().errors) == (10, 0), target
