"""Only a save that worked, and that holds a model, keeps steps and moves the checkpoint's timestamp."""

import io

import pytest
import torch

from mfu_meter import attach
from tests.support.lin import layer, rows


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError("No space left on device")


class Job:
    def __init__(self, clock):
        self.clock, self.model = clock, torch.nn.Sequential(layer(), layer(), layer())
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.meter = attach(self.model, self.optimizer, run_dir="run", peak_flops=1e12)

    def steps(self, count):
        for _ in range(count):
            self.model(rows()).sum().backward()
            self.clock.sleep(1)
            self.optimizer.step()

    def checkpoint_age(self):
        return self.clock.epoch + self.clock.now - self.meter._core.details().last_checkpoint_at


SAVES = {
    "weights": (lambda job: job.model.state_dict(), True),
    "weights, nested": (lambda job: {"state": {"net": job.model.state_dict()}, "step": 3}, True),
    "the whole module": (lambda job: job.model, True),
    "the optimizer": (lambda job: job.optimizer.state_dict(), True),
    "weights as one vector": (lambda job: torch.nn.utils.parameters_to_vector(job.model.parameters()), True),
    "most layers": (lambda job: job.model[:2].state_dict(), True),
    "a loss curve": (lambda job: {"losses": [0.5] * 100_000}, False),
    "the generator's state": (lambda job: torch.get_rng_state(), False),
    "a batch": (lambda job: (rows(), rows()), False),
    "many predictions": (lambda job: [rows(1000)] * 5, False),
}


def lost_after(job):
    """The weights are like the last save's, but match none exactly."""
    job.meter.close(failed=True)
    rounded = {name: each.bfloat16() for name, each in job.model.state_dict().items()}
    resumed = Job(job.clock)
    resumed.model.load_state_dict(rounded)
    resumed.steps(1)
    return resumed.meter.snapshot().seconds["lost"]


@pytest.mark.parametrize("saved", SAVES)
def test_what_torch_save_must_hold_to_be_a_checkpoint(clock, saved):
    job, (make, is_checkpoint) = Job(clock), SAVES[saved]
    job.steps(3)
    torch.save(job.model.state_dict(), io.BytesIO())
    job.steps(10)
    torch.save(obj=make(job), f=io.BytesIO())
    assert (job.checkpoint_age(), lost_after(job)) == ((0, 0) if is_checkpoint else (10, 10))


@pytest.mark.parametrize("in_phase", [False, True])
@pytest.mark.parametrize("with_state", [False, True])
def test_a_save_that_raised_is_no_checkpoint(clock, in_phase, with_state):
    def save(file):
        with job.meter.phase("checkpoint") if in_phase else torch.no_grad():
            torch.save([job.model.state_dict(), with_state and job.meter.state_dict()], file)

    job = Job(clock)
    job.steps(3)
    save(io.BytesIO())
    job.steps(10)
    with pytest.raises((OSError, RuntimeError)):
        save(FullDisk())
    assert (job.checkpoint_age(), job.meter._core.details().totals.checkpoints) == (10, 1)
    assert lost_after(job) == (12 if with_state else 10)  # a state that is not loaded keeps nothing
