"""Loops whose work leaves the training thread or its stream, or runs under `inference_mode`."""

import pytest
import torch
from torch import nn

from tests.gpu.comparison import STEPS, assert_counted, open_meter, sgd_step
from tests.gpu.models import LINEAR, MLP, linear, mlp, rows
from tests.support.counting import step_of

ways = pytest.mark.parametrize("way", ["meter", "attach"])


@ways
@pytest.mark.real_card("the flag's and the mask's values")
def test_dropped_updates_and_padding_are_read_without_waiting(device, way):
    class Model(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids) @ self.weight.T).sum()

    model, scaler = Model(8, 8, device=device), torch.amp.GradScaler(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    mask = torch.ones(4, 4, dtype=torch.long, device=device).tril()
    with open_meter(way, model, optimizer) as meter:
        for step in range(6):
            optimizer.zero_grad()
            with step_of(way == "meter" and meter, batch := {"input_ids": mask, "attention_mask": mask}):
                scaler.scale(model(**batch) * (torch.inf if step % 3 == 2 else 1)).backward()
                scaler.step(optimizer)
            scaler.update()
    assert (meter.snapshot().optimizer_steps, meter.snapshot().unpadded_tokens) == (4, 6 * 10)


@ways
def test_updates_from_gradient_hooks(device, compare, way):
    """On a GPU these hooks run on the device's thread. Muon's matmuls are not the model's."""

    def train(metered):
        model, batch, losses = mlp().to(device), rows().to(device), []
        optimizers = {parameter: torch.optim.Muon([parameter]) for parameter in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(update)
        with open_meter(metered and way, model, list(optimizers.values())) as meter:
            for _ in range(STEPS):
                with step_of(way == "meter" and meter, batch):
                    loss = model(batch).square().mean()
                    loss.backward()
                losses.append(loss.detach())
        return meter, model, losses

    snapshot = compare.runs(train)
    assert_counted(snapshot, MLP)
    assert snapshot.optimizer_steps == STEPS


@ways
def test_a_teacher_under_inference_mode_with_accumulation(device, compare, way):
    steps, accumulated = 72, 4  # past the first audit

    def train(metered):
        student, teacher = mlp().to(device), mlp().to(device).eval().requires_grad_(False)
        optimizer, losses = torch.optim.SGD(student.parameters(), lr=0.01), []
        with open_meter(metered and way, [student, teacher], optimizer) as meter:
            for step in range(1, steps + 1):
                batch = rows().to(device)
                with step_of(way == "meter" and meter, batch):
                    with torch.inference_mode():
                        target = teacher(batch)
                    loss = (student(batch) - target.clone()).square().mean()
                    loss.backward()
                    if step % accumulated == 0:
                        optimizer.step()
                        optimizer.zero_grad()
                losses.append(loss.detach())
        return meter, student, losses

    snapshot = compare.runs(train)
    assert_counted(snapshot, MLP + 2 * LINEAR, steps=steps)
    assert snapshot.optimizer_steps == steps // accumulated


class TwoStreams(nn.Module):
    """Runs one of two branches on a side stream."""

    def __init__(self):
        super().__init__()
        self.main, self.side, self.head = linear(), linear(), linear()
        self.stream = None

    def forward(self, x):
        backend = torch.get_device_module(x.device)
        if self.stream is None:
            self.stream = backend.Stream()
        self.stream.wait_stream(backend.current_stream())
        with backend.stream(self.stream):
            side = self.side(x)
        main = self.main(x)
        backend.current_stream().wait_stream(self.stream)
        return self.head(torch.tanh(main + side))


@ways
def test_a_branch_on_a_side_stream(compare, way):
    assert_counted(compare.loop(TwoStreams(), rows(), way=way), (2 + 2 + 3) * LINEAR)


def prefetched(batches, device):
    """Copies each batch to the device on a side stream."""
    backend = torch.get_device_module(device)
    side = backend.Stream()
    for batch in batches:
        pinned = batch.pin_memory() if device == "cuda" else batch
        with backend.stream(side):
            copied = pinned.to(device, non_blocking=True)
        backend.current_stream().wait_stream(side)
        if device == "cuda":  # or the next copy could reuse this memory while the step still reads it
            copied.record_stream(backend.current_stream())
        yield copied


def test_a_prefetcher_on_a_side_stream(device, compare):
    def train(metered):
        model, losses = mlp().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = prefetched([rows() for _ in range(20)], device)
        with open_meter(metered and "meter", model, optimizer) as meter:
            for batch in meter.batches(loader) if meter else loader:
                with step_of(meter, batch):
                    losses.append(sgd_step(model, optimizer, batch))
        return meter, model, losses

    assert_counted(compare.runs(train), MLP, steps=20)
