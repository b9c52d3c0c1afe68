"""A private name that has moved costs its own feature and one warning. An old torch costs the whole meter."""

import pkgutil

import pytest
import torch
from torch.utils.data import DataLoader

from mfu_meter import Meter, attach
from mfu_meter.lightning import MFUCallback
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue import version as torch_version
from tests.support.installed import differences_from, installed
from tests.support.lin import LIN, layer, rows
from tests.support.lit import Lit, batches, trainer
from tests.support.programs import NOTHING, run_python


def train(way, **options):
    model = layer()
    optimizer = torch.optim.SGD(model.parameters())
    options = {"strict": False, "peak_flops": 1e12, **options}
    with Meter(model, **options) if way == "Meter" else attach(model, optimizer, **options) as meter:
        for x in DataLoader([rows() for _ in range(5)], None):
            with meter.step(x) if way == "Meter" else torch.enable_grad():
                model(x).sum().backward()
                optimizer.step()
    return meter.snapshot()


@pytest.mark.parametrize("way", ["Meter", "attach"])
@pytest.mark.parametrize("path", private.NEEDED_TO_COUNT)
def test_without_a_name_that_counting_needs_steps_are_still_timed(way, path, monkeypatch, warnings):
    resolve = pkgutil.resolve_name
    monkeypatch.setattr(pkgutil, "resolve_name", lambda name: resolve(name + "_moved" * (name == path)))
    figures = train(way)
    assert (figures.steps, figures.samples, figures.model_flops, figures.flops_exact) == (5, 40, None, False)
    assert figures.goodput > 0
    assert [path.replace(":", ".") in warning for warning in warnings()] == [True]


def test_given_flops_need_no_counting(monkeypatch):
    monkeypatch.setattr(private, "NEEDED_TO_COUNT", ["torch:moved"])
    figures = train("Meter", flops_per_step=LIN)
    assert (figures.model_flops, figures.peak_flops) == (5 * LIN, 1e12) and figures.mfu > 0


@pytest.mark.parametrize(
    ("owner", "name", "moved"),
    [
        *(
            (tap, "_install", lambda until: torch.moved)
            for tap in (events.backward, events.fetch, events.compiles)
        ),
        (private, "compiler_entry", lambda: (torch, "moved")),
    ],
)
def test_without_a_place_that_is_wrapped_steps_are_still_counted(owner, name, moved, monkeypatch, warnings):
    before = installed()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, moved)
        figures = train("attach")
    if not (private.GUARDS_SEE_MODES and owner in (events.backward, events.compiles)):  # which counts by them
        assert (figures.steps, figures.model_flops, len(warnings())) == (5, 5 * LIN, 1)
    assert differences_from(before) == []


@pytest.mark.slow
def test_the_import_survives_names_that_are_really_gone():
    script = """
import torch, torch._dynamo
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
del torch.utils.data.dataloader._BaseDataLoaderIter, torch._C._autograd._get_sequence_nr
del torch._dynamo.callback.callback_handler, torch._subclasses.fake_tensor.FakeTensor
del torch.utils._python_dispatch.TorchDispatchMode, torch._C._current_graph_task_id, torch._C.DispatchKey
del torch._C._dynamo.eval_frame._FrameAction, torch.utils._pytree.tree_leaves
import mfu_meter
from mfu_meter import *
with attach(model, optimizer, strict=False, peak_flops=1e12) as meter:
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
print(meter.snapshot().steps, meter.snapshot().model_flops)
"""
    done = run_python("-c", script, imported=NOTHING)
    assert done.stdout.split() == ["3", "None"]
    assert done.stderr.count("mfu_meter: ") == 3  # counting, compiles and fetches


def test_lightnings_steps_are_timed_by_hooks_if_its_loops_have_moved(clock, warnings):
    fitter = trainer(callback := MFUCallback(strict=False))
    del fitter.fit_loop.epoch_loop.manual_optimization  # which automatic optimization does not need
    fitter.fit(Lit(clock.sleep), batches(4), batches(1))
    figures = callback.meter.snapshot()
    assert (figures.model_flops, figures.seconds["step"], figures.seconds["eval"]) == (4 * LIN, 3, 10)
    assert ["manual_optimization" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("version", ["2.6.0+cu124", "2.8.0a0+git1234"])
def test_on_an_old_torch_every_way_in_stands_down_with_one_warning(version, monkeypatch, warnings):
    torch_version._is_supported.cache_clear()
    before, callback = installed(), MFUCallback()
    fitter = trainer(callback)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    meters = Meter(), attach(model := layer())
    assert differences_from(before) == [] and not model._forward_pre_hooks
    fitter.fit(Lit(), batches(2))
    assert [meter.snapshot().steps for meter in (*meters, callback.meter)] == [0, 0, 0]
    assert [version in warning and "older than 2.9" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("enabled", [True, False])
def test_what_works_with_the_meter_on_works_with_it_off(enabled):
    with Meter(enabled=enabled) as meter:
        for name in ("eval", "my own", "lost"):
            assert meter.phase(name)(lambda value: value)(7) == 7
        timed = meter.batches([5, 6])
        assert (next(timed), next(timed), list(timed), len(timed), timed[1]) == (5, 6, [5, 6], 2, 6)
        assert meter.batches(DataLoader(range(4), batch_size=2)).batch_size == 2
        with meter.step(rows(), samples=1, tokens=2, flops=3e6):
            meter.load_state_dict(meter.state_dict())
        meter.close(failed=False)
    assert meter.snapshot().seconds["lost"] >= 0 and isinstance(meter.report(), str)
