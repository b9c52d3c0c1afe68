"""The device clock, on the simulated card. tests/gpu/ has the cases that a real one can run too."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.stored.formats import state_from_dict
from tests.support.jobs import ledger_in
from tests.support.lin import LIN, layer, rows

LAUNCH_FAILURE = 719  # CUDA's number for a kernel that has crashed


@pytest.fixture
def device(on_card, card):
    card.queue_depth = 10**6  # so that the host never has to wait for it
    return on_card


def train(meter, device, steps, *, launch=0.005, fetch=0.0, item=False):
    def loader():
        for _ in range(steps):
            device.sleep(fetch)
            yield rows()

    model = layer()
    for batch in meter.batches(loader()):
        with meter.step(batch):
            model(batch).sum().backward()
            device.launch(0.1, launch)
            if item:
                torch.cuda.synchronize()


def seconds_behind(device):
    """How far the card is behind the host, which this waits for."""
    before = device.now
    torch.cuda.synchronize()
    return device.now - before


def seconds_a_step(snapshot):
    return LIN / snapshot.flops_per_second


def test_steps_take_the_devices_time_even_if_none_can_be_counted(device, monkeypatch):
    monkeypatch.setattr(StepCounter, "start", lambda counter: 1 / 0)
    with Meter(flops_per_step=LIN) as meter:
        train(meter, device, 20, item=True)
    assert device.card.events_made and meter.snapshot().flops_by_precision == {"fp32": 20 * LIN}
    assert seconds_a_step(meter.snapshot()) == approx(0.1, rel=0.01)


def test_steps_take_the_devices_time_and_nothing_waits_for_it(device):
    with Meter() as meter:
        train(meter, device, 100)
        assert meter.snapshot().steps < 10  # the host is 9.5 s ahead
        assert seconds_behind(device) == approx(9.4, abs=0.2)
    assert meter.snapshot().steps == 100
    assert seconds_a_step(meter.snapshot()) == approx(0.1)
    assert meter.snapshot().seconds["step"] == approx(99 * 0.1)


@pytest.mark.parametrize(
    ("fetch", "item", "starved"),
    [(0.03, False, 0), (0.15, False, 0.15 + 0.01 - 0.1), (0.03, True, 0.03)],
)
def test_a_fetch_is_charged_only_while_the_device_starves(device, fetch, item, starved):
    with Meter() as meter:
        train(meter, device, 200, launch=0.01, fetch=fetch, item=item)
    assert meter.snapshot().seconds["data_wait"] / 199 == approx(starved, abs=0.001)
    assert seconds_a_step(meter.snapshot()) == approx(0.1 + starved, abs=0.001)


def test_a_full_pool_merges_intervals_and_loses_no_time(device):
    with Meter() as meter:
        train(meter, device, 3000, launch=0.001, fetch=0.001)
        with meter.phase("eval"):
            device.launch(7, 0.001)
        assert seconds_behind(device) > 300  # nothing has waited for it
    assert device.card.events_made < 400
    seconds = meter.snapshot().seconds
    assert (seconds["step"], seconds["eval"], seconds["stall"]) == approx((2999 * 0.1, 7, 0), abs=0.01)


@pytest.mark.parametrize("rate", [0.999, 1.001])
def test_seconds_add_up_although_the_devices_clock_drifts(device, rate):
    device.card.clock_rate, started = rate, device.now
    with Meter() as meter:
        train(meter, device, 500, fetch=0.01, item=True)
    assert meter.snapshot().wall_seconds == approx(device.now - started, abs=1e-6)
    assert min(meter.snapshot().seconds.values()) >= 0
    assert seconds_a_step(meter.snapshot()) == approx(0.11, rel=0.002)


def test_a_checkpoint_holds_the_steps_that_were_still_queued(device):
    with Meter() as meter:
        train(meter, device, 20)
        assert state_from_dict(meter.state_dict()).totals.kept.flops == 20 * LIN


def test_evaluation_shows_while_it_is_open(device):
    with Meter() as meter:
        train(meter, device, 3, item=True)
        device.launch(1, 0)
        with meter.phase("eval"):
            device.sleep(0.5)
            assert meter.snapshot().seconds["eval"] == approx(0.5)


def test_another_thread_never_touches_the_device(device):
    with Meter() as meter:
        train(meter, device, 5)
        torch.cuda.synchronize()
        calls, seen = device.card.event_calls, []
        scraper = threading.Thread(target=lambda: seen.append(meter.snapshot()))
        scraper.start()
        scraper.join()
        assert seen and device.card.event_calls == calls


def test_no_event_is_used_during_graph_capture(device):
    with Meter() as meter:
        train(meter, device, 3)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            train(meter, device, 2)
            meter.snapshot()
            with torch.cuda.stream(torch.cuda.Stream()):  # which is not capturing
                next(iter(meter.batches([None]))), meter.snapshot()
        train(meter, device, 3)
    assert (meter.snapshot().steps, meter.snapshot().errors) == (6, 0)  # and the card has no complaint


def test_nor_while_another_thread_captures(device):
    has_begun, may_end = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.ones(1, device="cuda"), has_begun.set(), may_end.wait()

    with Meter() as meter, ThreadPoolExecutor(1) as pool:
        train(meter, device, 3)
        capturing = pool.submit(capture)
        has_begun.wait()
        try:
            for _ in range(2):  # with no random numbers, which torch 2.11 refuses meanwhile
                with meter.step(flops=LIN):
                    device.launch(0.1, 0.005)
        finally:
            may_end.set(), capturing.result()
        train(meter, device, 3)
    assert (meter.snapshot().steps, meter.snapshot().errors) == (8, 0)


def test_after_a_device_error_the_hosts_clock_takes_over(device, warnings):
    started = device.now
    with Meter(strict=False) as meter:
        train(meter, device, 5, item=True)
        device.card.error = LAUNCH_FAILURE
        train(meter, device, 5, item=True)
    snapshot = meter.snapshot()
    assert (snapshot.steps, snapshot.errors, len(warnings())) == (10, 1, 1)
    assert snapshot.wall_seconds == approx(device.now - started)
    assert seconds_a_step(snapshot) == approx(0.1, abs=1e-5)  # an idle card takes 4 us to start


def test_a_fetch_on_a_side_stream_does_not_hide_the_steps(device):
    model, side = layer(), torch.cuda.Stream()
    with Meter() as meter:
        for _ in range(50):
            with torch.cuda.stream(side):
                batch = next(meter.batches([rows()]))
            with meter.step(batch):
                model(batch).sum().backward()
                device.launch(0.1, 0.005)
    assert meter.snapshot().seconds["step"] == approx(49 * 0.1)


def test_a_signal_handler_may_save_state_in_the_middle_of_a_mark(device, monkeypatch):
    with Meter() as meter:
        record = torch.cuda.Event.record
        monkeypatch.setattr(torch.cuda.Event, "record", lambda *args: (record(*args), meter.state_dict()))
        train(meter, device, 20)
    assert (meter.snapshot().steps, meter.snapshot().seconds["step"]) == (20, approx(1.9))


def scraped(meter):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(meter.snapshot).result()


def test_a_scrape_has_every_step_once_the_device_is_idle(device):
    with Meter() as meter:
        for steps in range(1, 6):
            train(meter, device, 1, item=True)
            device.sleep(1)
            assert scraped(meter).steps == steps


def test_a_scrape_has_the_steps_that_ended_before_the_next_one_began(device):
    with Meter() as meter:
        train(meter, device, 5)
        torch.cuda.synchronize()  # as logging the loss does
        with meter.step(rows()):
            assert scraped(meter).steps == 5


@pytest.mark.parametrize("queued_seconds", [0, 500])
def test_a_finished_checkpoint_stays_a_checkpoint(device, queued_seconds):
    with Meter() as meter:
        train(meter, device, 3, item=True)
        with meter.phase("checkpoint"):
            device.sleep(60)
            device.launch(queued_seconds, 0)
        device.sleep(1)
        assert scraped(meter).seconds["checkpoint"] == approx(60, abs=0.001)
        assert scraped(meter).wall_seconds == approx(61.3, abs=0.001)
        torch.cuda.synchronize()


def hang(meter, device):
    train(meter, device, 5)
    with meter.step(rows()):
        device.launch(1800, 0)  # in a collective, whose peer has gone
    return device.now


def test_close_gives_up_on_a_hung_device_and_still_flushes(device, tmp_path, warnings):
    meter = Meter(run_dir=tmp_path)
    began = hang(meter, device)
    meter.close(failed=True)
    assert device.now - began < 5 and meter.snapshot().steps == 5
    assert ledger_in(tmp_path)["totals"]["kept"]["flops"] == 5 * LIN
    assert ["the last 1 of the steps" in warning for warning in warnings()] == [True]


def test_state_dict_in_a_signal_handler_gives_up_on_a_hung_device(device):
    states = []
    before = signal.signal(signal.SIGUSR1, lambda *_: states.append(meter.state_dict()))
    try:
        began = hang(meter := Meter(), device)
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert device.now - began < 5 and state_from_dict(states[0]).totals.kept.flops == 5 * LIN


def test_an_ordinary_state_dict_waits_for_a_slow_step(device):
    with Meter() as meter:
        train(meter, device, 2)
        with meter.step(batch := rows()):
            layer()(batch).sum().backward()
            device.launch(30, 0)
        assert state_from_dict(meter.state_dict()).totals.kept.flops == 3 * LIN


def test_closing_after_the_training_thread_has_ended_still_reads_its_last_steps(device):
    with Meter() as meter, ThreadPoolExecutor(1, initializer=torch.device("cuda").__enter__) as pool:
        pool.submit(train, meter, device, 10).result()
    assert (meter.snapshot().steps, meter.snapshot().errors) == (10, 0)


@pytest.mark.parametrize("ending", ["clean", "hung", "broken"])
def test_no_event_outlives_close(device, ending):
    gc.collect(), gc.disable()
    alive = device.card.events_alive
    try:
        with Meter(strict=False) as meter:
            hang(meter, device) if ending == "hung" else train(meter, device, 20)
            device.card.error = LAUNCH_FAILURE * (ending == "broken")
            assert device.card.events_alive > alive
        assert device.card.events_alive == alive
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_frees_none_of_an_open_meters_events(device):
    train(Meter(), device, 20)
    alive = device.card.events_alive
    if not (child := os.fork()):
        gc.collect()
        os._exit(device.card.events_alive != alive)
    assert alive and os.waitpid(child, 0)[1] == 0
