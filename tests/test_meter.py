import copy
import dataclasses
import gc
import io
import pickle
import threading
import weakref
from contextlib import nullcontext
from html.parser import HTMLParser

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.flops.estimating import estimator
from tests.support.lin import LIN, Loop, layer, rows
from tests.support.programs import NOTHING, free_port, run_python


def test_what_is_given_overrides_what_is_inferred():
    model = layer()
    with Meter(model) as meter:
        for _ in range(3):
            with meter.step(batch := rows(), samples=2, tokens=torch.tensor(100), flops=1e9):
                model(batch).sum().backward()
    snapshot = meter.snapshot()
    assert (snapshot.samples, snapshot.tokens, snapshot.model_flops) == (6, 300, 3e9)


def test_flops_per_step_may_be_a_function_of_the_batch():
    with Meter(flops_per_step=lambda batch: 1000 * batch["input_ids"].numel()) as meter:
        for length in (5, 7, 9):
            with meter.step({"input_ids": torch.ones(2, length, dtype=torch.long), "id": ["a", "b"]}):
                pass
    snapshot = meter.snapshot()
    assert (snapshot.samples, snapshot.tokens, snapshot.model_flops) == (6, 42, 42_000)


def test_a_failing_flops_per_step_costs_one_warning_and_the_steps_are_counted(clock, warnings):
    with Meter(flops_per_step=lambda batch: 1 / 0, strict=False) as meter:
        Loop(clock).steps(meter, 5)
    assert (meter.snapshot().model_flops, meter.snapshot().errors, len(warnings())) == (5 * LIN, 5, 1)


@pytest.mark.parametrize("tokens", [-1, float("nan"), "many", torch.ones(3), torch.ones((), device="meta")])
def test_a_wrong_amount_never_stops_the_step(warnings, tokens):
    with Meter(flops_per_step=1e9) as meter, meter.step(tokens=tokens):
        pass
    assert (meter.snapshot().steps, meter.snapshot().tokens) == (1, None)
    assert "step(tokens=...)" in warnings()[0]


def test_steps_that_cannot_be_counted_give_one_warning_with_the_fix(clock, warnings):
    with Meter() as meter:
        for _ in range(100):
            with meter.step(rows()):
                clock.sleep(1)
    snapshot = meter.snapshot()
    assert (snapshot.model_flops, snapshot.mfu, snapshot.flops_exact) == (None, None, False)
    assert snapshot.goodput == approx(0.99)
    (warning,) = warnings()
    assert "flops_per_step" in warning


@pytest.mark.parametrize("method", ["plan", "record"])
def test_a_failure_inside_the_meter_is_one_warning_and_a_counter(clock, monkeypatch, warnings, method):
    with Meter(strict=False) as meter:
        Loop(clock).steps(meter, 1)
        monkeypatch.setattr(estimator.Estimator, method, lambda *args, **kwargs: 1 / 0)
        Loop(clock).steps(meter, 10)
    assert (meter.snapshot().steps, meter.snapshot().errors) == (11, 10)
    assert len([warning for warning in warnings() if "ZeroDivisionError" in warning]) == 1


def test_strict_raises_the_meters_own_failures(clock, monkeypatch):
    monkeypatch.setattr(estimator.Estimator, "record", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError), Meter(strict=True) as meter:
        Loop(clock).steps(meter, 1)


def test_an_exception_reaches_the_user_unchanged_and_the_figures_are_flushed(clock, capsys, tmp_path):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught, Meter(run_dir=tmp_path, summary=True) as meter:  # noqa: PT012
        Loop(clock).steps(meter, 3)
        with meter.step(rows(5)):  # a new shape, so the counter is on
            raise error
    assert caught.value is error and error.__context__ is None
    assert "failed after 3.0 s, 3 steps" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "ledger.json").exists()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_snapshot_is_frozen_and_time_stops_at_close(clock):
    with Meter() as meter:
        Loop(clock).steps(meter, 3)
    clock.sleep(100)
    meter.close()
    Loop(clock).steps(meter, 3)
    assert (meter.snapshot().wall_seconds, meter.snapshot().steps) == (3, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        meter.snapshot().steps = 0


def test_snapshots_from_another_thread_lose_no_step():
    stop, seen = threading.Event(), []

    def watch():
        while not stop.is_set():
            seen.append(meter.snapshot().steps)

    with Meter(flops_per_step=1e6) as meter:
        watcher = threading.Thread(target=watch)
        watcher.start()
        for _ in range(20_000):
            with meter.step():
                pass
        stop.set()
        watcher.join()
    assert meter.snapshot().model_flops == 20_000 * 1e6
    assert seen == sorted(seen)


def test_the_loop_may_run_in_another_thread_than_the_one_that_made_the_meter(clock):
    with Meter() as meter:
        trainer = threading.Thread(target=Loop(clock).steps, args=(meter, 4))
        trainer.start()
        trainer.join()
    assert meter.snapshot().model_flops == 4 * LIN


def test_batches_keeps_the_loaders_length_attributes_and_errors():
    loader = torch.utils.data.DataLoader(range(10), batch_size=4)
    with Meter() as meter:
        batches = meter.batches(loader)
        assert (len(batches), batches.batch_size) == (3, 4)
        assert [len(batch) for _ in range(2) for batch in batches] == [4, 4, 2] * 2
        assert len(iter(batches)) == 3 and meter.batches([5, 6])[1] == 6
        assert type(copy.deepcopy(batches)) is type(loader)
        endless = meter.batches(1 / n for n in (1, 2, 0))
        assert not hasattr(endless, "__len__") and (next(endless), next(endless)) == (1, 0.5)
        with pytest.raises(ZeroDivisionError):
            next(endless)


def test_a_step_around_smaller_steps_gives_way_to_them(clock, warnings):
    with Meter() as meter, meter.step(rows()):
        Loop(clock).steps(meter, 2)
    assert (meter.snapshot().steps, meter.snapshot().model_flops, len(warnings())) == (2, 2 * LIN, 1)


def test_names_that_only_the_meter_books_are_refused(clock, warnings):
    with Meter() as meter:
        Loop(clock).spend(meter, "step", 5)
        Loop(clock).spend(meter, "downtime", 5)
    assert (meter.snapshot().goodput, meter.snapshot().seconds["downtime"], len(warnings())) == (0, 0, 2)


def test_a_meter_that_is_off_does_nothing(clock, tmp_path, capsys):
    loader, threads = [rows()], threading.active_count()
    with Meter(enabled=False, port=0, run_dir=tmp_path / "run", summary=True) as meter:
        Loop(clock).steps(meter, 2)
        Loop(clock).spend(meter, "eval", 1)
        meter.load_state_dict(meter.state_dict())
        assert list(meter.batches(loader)) == loader and threading.active_count() <= threads
    assert (meter.port, meter.snapshot().steps, meter.snapshot().mfu, meter.report()) == (None, 0, None, "")
    assert not list(tmp_path.iterdir()) and capsys.readouterr().out == ""


def test_a_model_that_holds_its_meter_can_be_copied_and_pickled():
    model = layer()
    with Meter(model, port=0) as model.meter:
        assert copy.deepcopy(model).meter is model.meter
        assert pickle.loads(pickle.dumps(model)).meter.port is None


def test_the_meter_keeps_no_model_or_batch_alive():
    model, batch = layer(), rows()
    with Meter(model) as meter:
        with meter.step(batch):
            model(batch).sum().backward()
        references = weakref.ref(model), weakref.ref(batch)
        del model, batch
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_batch_replicas_divides_samples_and_tokens_but_not_this_ranks_flops(clock):
    with Meter(batch_replicas=4) as meter:
        Loop(clock).steps(meter, 3)
    assert (meter.snapshot().samples, meter.snapshot().model_flops) == (3 * 8 / 4, 3 * LIN)


@pytest.mark.parametrize("seconds", [1, 1e-4])
def test_steps_in_which_nothing_is_seen_do_not_pass_for_an_mfu_near_zero(clock, seconds):
    """As when a loop warms up in torch, and then goes on in an extension's own kernels."""
    with Meter(peak_flops=1e9) as meter:
        Loop(clock).steps(meter, 3)
        for _ in range(100):
            with meter.step(rows()):
                clock.sleep(seconds)
    assert (meter.snapshot().steps, meter.snapshot().mfu) == (103, None)


@pytest.mark.slow
def test_importing_is_quiet_and_light_and_an_unclosed_meter_reports_at_exit():
    script = """
import sys, mfu_meter
assert "torch" not in sys.modules
meter = mfu_meter.Meter(summary=True, peak_flops=1e12)
assert not {"lightning", "transformers"} & set(sys.modules)
with meter.step(): pass
"""
    done = run_python("-c", script, imported=NOTHING)
    assert "finished after" in " ".join(done.stdout.split())
    (line,) = [line for line in done.stderr.splitlines() if "torch/" not in line or "jit" in line]
    assert line.startswith("mfu_meter: no matmul")


def test_a_step_whose_end_was_lost_to_an_interrupt_does_not_stop_the_meter(clock):
    with Meter() as meter:
        meter.step(rows()).__enter__()
        Loop(clock).steps(meter, 3)
    assert meter.snapshot().model_flops == 3 * LIN


def test_a_step_inside_eval_is_eval(clock):
    with Meter() as meter:
        Loop(clock).steps(meter, 3)
        with meter.phase("eval"):
            Loop(clock).steps(meter, 5)
    assert (meter.snapshot().steps, meter.snapshot().seconds["eval"]) == (3, 5)


@pytest.mark.parametrize("wrapped", ["forward", "backward"])
def test_a_phase_that_takes_work_out_of_a_step_makes_the_count_inexact(warnings, wrapped):
    model = layer()
    with Meter(model) as meter, meter.step(batch := rows()):
        with meter.phase("forward") if wrapped == "forward" else nullcontext():
            loss = model(batch).sum()
        with meter.phase("backward") if wrapped == "backward" else nullcontext():
            loss.backward()
    assert not meter.snapshot().flops_exact
    assert [f"phase('{wrapped}')" in warning for warning in warnings()] == [True]


def test_a_closed_output_does_not_end_the_program(monkeypatch, warnings):
    class Closed(io.StringIO):
        def write(self, text):
            if text:
                raise BrokenPipeError

    monkeypatch.setattr("sys.stdout", Closed())
    Meter(summary=True, strict=False).close()
    assert ["BrokenPipeError" in warning for warning in warnings()] == [True]


def test_at_a_prompt_a_cell_that_is_run_again_gets_its_port_back(monkeypatch, warnings):
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    port = free_port()
    assert ([Meter(port=port, run_dir="run").port for _ in range(2)], warnings()) == ([port, port], [])


@pytest.mark.parametrize("given_at", [0, 3])
@pytest.mark.parametrize("others", ["counted", "hidden", "unknown"])
def test_flops_for_one_step_do_not_vouch_for_the_others(given_at, others):
    class RawLinear(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.empty_like(x))
        backward = staticmethod(lambda ctx, gradient: torch.empty_like(gradient))

    model = layer()
    with Meter(model) as meter:
        for index in range(6):
            with meter.step(x := rows(), flops=1e9 if index == given_at else None):
                if others != "unknown":
                    model(RawLinear.apply(x) if others == "hidden" else x).sum().backward()
    assert meter.snapshot().flops_exact == (others == "counted")
    assert "as given" not in meter.report().partition("Peak")[0]
    assert ("INEXACT" in meter.report()) == (others != "counted")


def test_a_step_that_took_another_path_only_once_is_counted():
    model = layer()
    with Meter(model) as meter:
        for index in range(20):
            with meter.step(x := rows()):
                model(model(x) if index == 10 else x).sum().backward()
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (21 * LIN, True)


def test_metrics_are_the_recent_figures_and_leave_out_what_is_unknown(clock):
    loop, meter = Loop(clock), Meter(peak_flops=10 * LIN)
    assert meter.metrics() == Meter(enabled=False).metrics() == {}
    loop.steps(meter, 1, 0)
    loop.steps(meter, 30, 2)
    loop.spend(meter, "eval", 20)
    loop.steps(meter, 20, 1)
    expected = {"mfu": 0.1, "tflops_per_second": LIN / 1e12, "samples_per_second": 8, "goodput": 80 / 100}
    assert meter.metrics() == approx(expected)
    meter.close()
    assert meter.metrics() == approx(expected)


def test_metrics_do_not_touch_the_device(on_card, card):
    meter = Meter(peak_flops=10 * LIN)
    Loop(on_card).steps(meter, 10)
    on_card.launch(100)
    before = card.event_calls, card.now
    assert meter.metrics()["mfu"] == approx(0.1, rel=0.01) and (card.event_calls, card.now) == before


def test_a_notebook_gets_the_html_report_in_a_frame_and_no_style_of_its_own(clock):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    meter = Meter(run='"></iframe><style>', peak_flops=10 * LIN)
    assert "no step was seen" in meter._repr_html_() and Meter(enabled=False)._repr_html_() is None
    Loop(clock).steps(meter, 5)
    parser.feed(meter._repr_html_())
    ((tag, attributes),) = tags
    assert (tag, attributes["sandbox"]) == ("iframe", "")
    assert (
        "<b>10.0%</b>MFU" in attributes["srcdoc"]
        and "&lt;/iframe&gt;&lt;style&gt;</h1>" in attributes["srcdoc"]
    )


def test_effective_mfu_is_not_above_mfu_after_a_quick_first_step(clock):
    with Meter(peak_flops=10 * LIN) as meter:
        Loop(clock).steps(meter, 1, seconds=0.1)
        Loop(clock).steps(meter, 7)
    assert meter.snapshot().effective_mfu == meter.snapshot().mfu == pytest.approx(0.1)


def test_the_reports_time_a_step_is_that_of_the_step_whose_flops_it_gives(clock):
    with Meter(model := layer(), peak_flops=10 * LIN) as meter:
        for count in (40, 8, 8, 8):  # the first is not timed, and the mean one has 16 rows
            with meter.step(x := rows(count)):
                model(x).sum().backward()
                clock.sleep(count / 8)
    report = " ".join(meter.report().split())
    assert all(each in report for each in ("196.6 kFLOP/s", "2.0 s a step", "393.2 kFLOP a step")), report
