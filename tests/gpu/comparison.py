"""Trains a model with a meter and without one, and checks that the two runs end the same."""

import copy
import math
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from mfu_meter import Meter, attach
from tests.card.state import simulated_card
from tests.support.counting import step_of

STEPS = 4
# For kernels that add in no fixed order. bf16 has 8 significant bits, so this is a few of its last places.
REORDERED_SUMS = 0.02


class Comparison:
    def __init__(self, device, record_property):
        self.device, self._record = device, record_property
        self.card = simulated_card() if device == "cuda" else None

    def loop(self, model, batch, *, way="meter", steps=STEPS, prepare=None, tolerance=0, **options):
        """The snapshot after `steps` SGD steps on one batch. `prepare(model)` gives what to call in its place."""

        def train(metered):
            trained = copy.deepcopy(model).to(self.device)
            inputs = batch.detach().to(self.device).requires_grad_(batch.requires_grad)
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
            forward, losses = prepare(trained) if prepare else trained, []
            with open_meter(metered and way, forward, optimizer, **options) as meter:
                for _ in range(steps):
                    with step_of(way == "meter" and meter, inputs):
                        losses.append(sgd_step(forward, optimizer, inputs))
            return meter, trained, losses

        return self.runs(train, tolerance)

    def runs(self, train, tolerance=0):
        """The snapshot of `train(metered=True)`, which returns its meter, model and losses.

        On a GPU, tensors may differ by `tolerance` times their largest value. On a CPU they may not differ.
        The simulated card has no values, so there both runs must ask cuBLAS for the same, in the same order.
        """
        # The metered run is first, so that it meets what happens only once: cold compiles, and autotuning.
        meter, found = self._run(train, metered=True)
        _, expected = self._run(train, metered=False)
        assert found.keys() == expected.keys()
        differences = {name: _difference(found[name], expected[name]) for name in expected}
        self._record("against unmetered", f"{max(differences.values()):.2g}")
        allowed = 0 if self.device == "cpu" else tolerance
        changed = {name: share for name, share in differences.items() if not share <= allowed}  # NaN too
        assert not changed, f"the meter changed {changed}"
        return meter.snapshot()

    def _run(self, train, metered):
        torch.compiler.reset()
        torch.manual_seed(0)
        modes = _get_current_dispatch_mode_stack()
        self._matmuls()
        meter, model, losses = train(metered)
        assert _get_current_dispatch_mode_stack() == modes, "a dispatch mode was left on"
        if self.card:
            states = {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state()}
            return meter, {
                "matmuls": self._matmuls(),
                **{f"{kind} generator": x.double() for kind, x in states.items()},
            }
        tensors = {"losses": torch.stack([torch.as_tensor(loss) for loss in losses]), **model.state_dict()}
        tensors |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
        tensors |= {
            f"next random numbers on {kind}": torch.rand(8, device=kind) for kind in ("cpu", self.device)
        }
        return meter, {name: tensor.to("cpu", torch.float64) for name, tensor in tensors.items()}

    def _matmuls(self):
        """The FLOPs of each since the last call, after their number."""
        kernels = self.card.take_kernels() if self.card else []
        flops = [float(name.split()[1]) for name in kernels if name.startswith("cublas ")]
        return torch.tensor([len(flops), *flops], dtype=torch.float64)


def sgd_step(model, optimizer, batch):
    """Returns the loss. The gradients stay until the next step."""
    optimizer.zero_grad()
    loss = model(batch).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def open_meter(way, model, optimizer, **options):
    """A context that gives a `Meter`, an attached one, or None if `way` is false."""
    if not way:
        return nullcontext()
    return Meter(model, **options) if way == "meter" else attach(model, optimizer, **options)


def compiled(function, device):
    """By Inductor on a GPU. On a CPU its C++ builds would take most of the suite's time."""
    return torch.compile(function, backend="inductor" if device == "cuda" else "aot_eager", fullgraph=True)


def assert_counted(snapshot, flops, recomputed=0, steps=STEPS):
    """Each of `steps` steps was counted at these FLOPs, and called exact."""
    found = (snapshot.steps, snapshot.model_flops, snapshot.recomputed_flops, snapshot.flops_exact)
    expected = (steps, steps * flops, steps * recomputed, True)
    assert found == expected, f"steps, FLOPs, recomputed FLOPs and exact are {found}, not {expected}"
    assert snapshot.errors == 0


def assert_cublas_agrees(flops):
    """On the simulated card, with all that cuBLAS has been asked for since the test began."""
    if card := simulated_card():
        assert card.cublas_flops == flops


def _difference(found, expected):
    if found.shape != expected.shape:
        return math.inf
    return ((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
