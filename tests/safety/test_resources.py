"""What a meter holds is bounded, however it is used."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch

from mfu_meter import Meter, attach
from mfu_meter.core.process import open_cores
from mfu_meter.flops.batch_amounts import samples_and_tokens
from mfu_meter.flops.batches import signature_of
from tests.support.jobs import ledger_in
from tests.support.lin import layer, rows
from tests.support.programs import free_port, run_python


def trial(way="attach", model=None, **options):
    model = model or layer()
    optimizer = torch.optim.SGD(model.parameters())
    options = {"peak_flops": 1e12, **options}
    meter = attach(model, optimizer, **options) if way == "attach" else Meter(model, **options)
    with meter.step() if way == "Meter" else nullcontext():
        model(rows()).sum().backward()
        optimizer.step()
    return meter


def in_a_cycle():
    model = layer()
    model.me = [model]
    return model


def held():
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


@pytest.fixture
def no_collector():
    trial().close()  # torch's first optimizer imports much, and leaves cycles
    gc.collect()
    gc.disable()
    yield
    gc.enable()


SAME_MODEL = layer()
SWEEPS = {
    "a new model": (1000, lambda: trial(port=0)),
    "a model in a cycle": (50, lambda: trial(model=in_a_cycle(), port=0)),
    "one model, and a new optimizer": (50, lambda: trial(model=SAME_MODEL, port=0)),
    "a Meter": (50, lambda: trial("Meter", port=0) and None),
    "a folder each": (50, lambda: trial(run_dir=os.urandom(8).hex())),
}


@pytest.mark.slow
@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_that_never_closes_its_meters(sweep, no_collector):
    (trials, one_trial), (threads, files) = SWEEPS[sweep], held()
    results = [one_trial() for _ in range(trials)]
    most = 4 if "cycle" in sweep else 1  # of meters, each with two threads and at most four descriptors
    assert len(open_cores) <= most
    assert held()[0] <= threads + 2 * most and held()[1] <= files + 4 * most + 2  # and the pipe for signals
    assert {meter.snapshot().steps for meter in results if meter} <= {1}


def test_a_dead_trial_gives_up_its_port_and_its_folder_and_says_what_was_assumed(
    no_collector, tmp_path, warnings
):
    port = free_port()
    trial(model=in_a_cycle(), port=port, run_dir=tmp_path)
    assert trial(port=port, run_dir=tmp_path).port == port
    assert "taken to have finished" in warnings()[0] and not list(tmp_path.glob("job-*"))
    assert ledger_in(tmp_path)["totals"]["restarts"] == 0


def test_meters_that_can_still_see_steps_stay_open():
    model = layer()
    kept = [
        trial(model=model),
        trial("Meter"),
    ]  # the second's model is dead, but it may be given another's steps
    for _ in range(10):
        trial()
    assert all(meter._core.is_open for meter in kept)


@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_a_counted_step_keeps_no_activation_waiting_for_the_collector(way, no_collector):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    def step():
        Double.apply(hidden := model(rows())).sum().backward()
        return weakref.ref(hidden)

    model = layer()
    meter = Meter(model) if way == "Meter" else attach(model)
    with meter.step() if way == "Meter" else nullcontext():
        assert step()() is None


def test_a_pass_that_raised_does_not_keep_its_model_alive():
    attach(model := layer(), peak_flops=1e12)
    with pytest.raises(RuntimeError):
        model(torch.ones(8, 3))  # as when memory runs out
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("rebuilds", [False, True])
def test_at_a_prompt_only_a_meter_on_the_same_or_a_dead_model_makes_way(monkeypatch, rebuilds):
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    models = [layer(), layer()]
    first, other = [Meter(model) for model in models]
    models[0] = layer() if rebuilds else models[0]
    Meter(models[0])
    assert (first._core.is_open, other._core.is_open) == (False, True)


class Visited:
    times = 0

    @property
    def __class__(self):  # which `isinstance` asks for
        Visited.times += 1
        return Visited


def tree(width, depth):
    return [tree(width, depth - 1)] * width if depth else Visited()


class Dataset:
    def __init__(self):
        vars(self).update((f"item {index}", Visited()) for index in range(50_000))


METADATA = {
    "a vocabulary": lambda: {str(index): Visited() for index in range(50_000)},
    "a list of records": lambda: [{"text": Visited()}] * 50_000,
    "a tree": lambda: tree(100, 4),
    "an object": Dataset,
}


@pytest.mark.parametrize("metadata", METADATA)
def test_reading_a_batch_is_bounded_and_finds_the_arrays_behind_the_metadata(metadata):
    batch = {"before": METADATA[metadata](), "input_ids": torch.ones(4, 10, dtype=torch.long)}
    Visited.times = 0
    isinstance(Visited(), int)
    signature_of([{"one": Visited()}])
    per_visit, Visited.times = Visited.times, 0
    assert signature_of(batch) == ((4, 10),)
    assert 0 < Visited.times <= 4096 * per_visit
    assert samples_and_tokens(batch) == (4, 40)


def test_a_batch_of_very_many_tensors_is_known_by_the_first_few_thousand():
    assert len(signature_of([torch.ones(1)] * 100_000)) <= 4096
    assert len(signature_of({"images": [torch.ones(1)] * 1000})) == 1000


LOOPED_EXPERTS = """
import resource, sys, torch, mfu_meter
from torch.utils.checkpoint import checkpoint

class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(128, 48, 48))

    def mix(self, x):
        return sum((x @ self.weight[expert]).tanh() for expert in range(128))

    def forward(self, x):
        return checkpoint(self.mix, x, use_reentrant=False) if sys.argv[1] == "checkpointed" else self.mix(x)

def peak_megabytes():
    for _ in range(2):
        model(torch.ones(4, 48)).mean().backward()
        optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

model = torch.nn.Sequential(*(Experts() for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters())
before = peak_megabytes()
with mfu_meter.attach(model, optimizer, peak_flops=1e12, memory_bandwidth=1e11):
    print(peak_megabytes() - before)
"""


@pytest.mark.parametrize("variant", ["plain", "checkpointed"])
def test_experts_that_are_sliced_in_a_loop_do_not_grow_the_process(variant):
    """Each of the 512 slices has a gradient of 1.2 MB. A heap that could reuse none would grow by 600 MB."""
    assert int(run_python("-c", LOOPED_EXPERTS, variant).stdout) < 100
