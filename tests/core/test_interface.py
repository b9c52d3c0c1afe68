"""What an adapter can count on, from a live core and from a null one."""

import inspect

import pytest
import torch

from mfu_meter import Meter
from mfu_meter.core.interface import Core, InferringCore
from mfu_meter.core.null import NullCore
from mfu_meter.core.opening import open_core
from mfu_meter.core.process import open_cores
from mfu_meter.flops.overrides import Overrides
from mfu_meter.options import read_options
from tests.support.installed import differences_from, installed
from tests.support.lin import FORWARD, LIN, layer, rows
from tests.support.programs import NOTHING, run_python


def opened(model=None, **options):
    return open_core([model] if model else [], read_options({"peak_flops": 10 * LIN, **options}))


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


@pytest.mark.parametrize("enabled", [True, False])
def test_both_cores_take_the_same_calls(enabled):
    core = opened(enabled=enabled)
    for name, member in vars(Core).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            assert defaults_of(getattr(core, name)) == defaults_of(member), name
    assert [name for name in Core.__annotations__ if not hasattr(core, name)] == []


def test_a_live_core_shows_an_adapter_none_of_its_parts():
    declared = {*dir(InferringCore), *Core.__annotations__, *InferringCore.__annotations__}
    for_the_process = {
        "options",
        "start",
        "is_in_forked_worker",
        "close_as_left_over",
        "note_script_ended",
        "close_at_exit",
        "disown",
    }
    assert {name for name in dir(opened()) if not name.startswith("_")} - declared == for_the_process


def test_a_null_core_installs_nothing_records_nothing_and_says_nothing(warnings, tmp_path):
    before, core = installed(), opened(enabled=False, run_dir="run", port=0, summary=True)
    assert isinstance(core, NullCore) and core not in open_cores and differences_from(before) == []
    assert (core.begin_step(rows()), core.enter("eval"), core.port, core.is_open) == (
        False,
        False,
        None,
        False,
    )
    core.problems.warn("anything")
    core.load_state_dict("not a state")
    core.close()
    assert (core.recent(), core.state_dict(), core.report(), warnings()) == ({}, {}, "", [])
    assert list(tmp_path.iterdir()) == []


def test_a_meter_that_is_off_hands_out_the_same_kinds_of_scope(warnings):
    def kinds(meter):
        return [type(each) for each in (meter.step(), meter.phase("eval"), meter.batches([1]))]

    class Unreadable:
        def __float__(self):
            pytest.fail("a meter that is off read a value")

    off = Meter(enabled=False)
    assert kinds(off) == kinds(Meter())
    with off.step(tokens=-1, samples=Unreadable()), off.phase("lost"):
        pass
    assert (warnings(), off.snapshot().errors) == ([], 0)


def test_kinds_of_step_with_one_shape_and_one_fingerprint_are_counted_apart(clock):
    """Neither makes an autograd node, so only its kind tells one pass from three."""
    core = opened(model := layer())
    for _ in range(10):
        for kind, passes in (("prefill", 3), ("decode", 1)):
            core.begin_step(batch := rows(), kind=kind)
            with torch.no_grad():
                for _ in range(passes):
                    model(batch)
            clock.sleep(passes)
            core.end_step()
    details = core.details()
    flops = {kind: sums.model_flops for kind, sums in details.reading.by_kind.items() if sums.steps}
    assert flops == {"prefill": 30 * FORWARD, "decode": 10 * FORWARD}
    assert details.reading.sums.model_flops == 40 * FORWARD and details.flops_exact


def test_a_further_call_adds_samples_only_if_its_batch_is_new(clock):
    core = opened(model := layer())
    for is_new_batch in (False, True):
        core.begin_step(batch := rows())
        core.add_call(batch, is_new_batch=is_new_batch)
        (model(batch) + model(batch)).sum().backward()
        core.end_step()
    sums = core.details().reading.sums
    assert (sums.steps, sums.samples, sums.model_flops) == (2, 8 + 16, 4 * LIN)


def test_recent_figures_are_those_that_trackers_get(clock):
    core = opened()
    for seconds in (2, 1, 1):
        core.begin_step(None, Overrides(tokens=50, flops=LIN))
        clock.sleep(seconds)
        core.end_step()
    assert core.recent() == pytest.approx(
        {"mfu": 0.1, "tflops_per_second": LIN / 1e12, "tokens_per_second": 50, "goodput": 2 / 4}
    )


def test_what_mfu_meter_run_needs_before_the_script_starts_imports_no_library():
    script = (
        "import sys, mfu_meter.script.instrument; print({'torch', 'prometheus_client'} & set(sys.modules))"
    )
    assert run_python("-c", script, imported=NOTHING).stdout.strip() == "set()"
