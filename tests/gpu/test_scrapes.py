"""`/metrics` and `snapshot()` from another thread, while the training thread uses the device."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from mfu_meter import Meter
from tests.card.state import simulated_card
from tests.gpu.comparison import assert_counted, open_meter, sgd_step
from tests.gpu.models import MLP, mlp, rows
from tests.support.counting import step_of
from tests.support.programs import scrape, value
from tests.support.time import eventually


@contextmanager
def scraping(meter):
    """Scrapes until the block ends. It gives a list that grows by the steps and FLOPs of each scrape."""
    seen, stop = [], threading.Event()

    def keep_scraping():
        while not stop.wait(0.002):
            meter.snapshot()
            samples = scrape(meter.port)
            seen.append((value(samples, "steps_total"), value(samples, "model_flops_total") or 0))

    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(keep_scraping)
        try:
            yield seen
        finally:
            stop.set()
            scraper.result()  # raises what the thread raised


def wait_for_a_whole_scrape(seen):
    so_far = len(seen)
    eventually(lambda: len(seen) >= so_far + 2, 20)  # the next to end may have begun earlier


def steps(meter, model, count):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, losses = rows().to(model[0].weight.device), []
    for _ in range(count):
        with step_of(meter, batch):
            losses.append(sgd_step(model, optimizer, batch))
    return losses


def test_scrapes_during_training_are_consistent(device, compare, record_property):
    scrapes = []

    def train(metered):
        model, losses = mlp().to(device), []
        with (
            open_meter(metered and "meter", model, None, port=0) as meter,
            scraping(meter) if meter else nullcontext([]) as seen,
        ):
            for _ in range(5):
                losses += steps(meter, model, 40)
                if meter:
                    wait_for_a_whole_scrape(seen)
        scrapes.extend(seen)
        return meter, model, losses

    assert_counted(compare.runs(train), MLP, steps=200)
    record_property("scrapes", str(len(scrapes)))
    assert scrapes == sorted(scrapes) and len(set(scrapes)) > 1
    assert [flops for _, flops in scrapes] == [count * MLP for count, _ in scrapes]


def test_a_scrape_shows_every_step_that_the_device_had_finished_as_the_next_began(device):
    """A scrape never touches the device. The training thread reads the events, at its next mark."""
    model = mlp().to(device)
    with Meter(model, port=0) as meter, scraping(meter) as seen:
        steps(meter, model, 10)
        with meter.step(flops=MLP):
            if device == "cuda":
                torch.cuda._sleep(200_000_000)  # cycles: the device ends this step 0.1 s after the host
        torch.get_device_module(device).synchronize()
        time.sleep(0.05)  # events are read at most once in 0.02 s
        with meter.step(flops=MLP):
            wait_for_a_whole_scrape(seen)
            assert seen[-1] == (10 + 1, (10 + 1) * MLP)


@pytest.mark.gpu
def test_a_scrape_does_not_break_the_capture_of_a_cuda_graph():
    """While a graph is captured, CUDA forbids every thread to query an event, and drops the graph if one does."""
    model, total, graph = mlp().cuda(), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    total.add_(1)  # loads the kernel
    with Meter(model, port=0) as meter:
        steps(meter, model, 10)  # their last events stay unread
        with torch.cuda.graph(graph), scraping(meter) as seen:
            total.add_(1)
            wait_for_a_whole_scrape(seen)
        for _ in range(5):
            with meter.step(flops=MLP):
                graph.replay()
    snapshot = meter.snapshot()
    assert simulated_card() or total.tolist() == [1 + 5] * 8  # the simulated card complains instead
    assert (snapshot.steps, snapshot.model_flops, snapshot.errors) == (15, 15 * MLP, 0)
