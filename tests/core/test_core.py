"""What an adapter can count on from a core."""

import pytest
import torch

from mfu_meter import Meter
from mfu_meter.core.opening import open_core
from mfu_meter.core.process import open_cores
from mfu_meter.flops.overrides import Overrides
from mfu_meter.options import read_options
from tests.support.installed import differences_from, installed
from tests.support.lin import FORWARD, LIN, layer, rows
from tests.support.programs import NOTHING, run_python


def opened(model=None, **options):
    return open_core([model] if model else [], read_options({"peak_flops": 10 * LIN, **options}))


def test_a_meter_that_is_off_installs_nothing_records_nothing_and_says_nothing(warnings, tmp_path):
    class Unreadable:
        def __float__(self):
            pytest.fail("a meter that is off read a value")

    before, off = installed(), Meter(enabled=False, run_dir="run", port=0, summary=True)
    assert not open_cores and differences_from(before) == []
    for batch in off.batches([rows()]):
        with off.step(batch, tokens=-1, samples=Unreadable()), off.phase("lost"), off.rollout():
            off.load_state_dict("not a state")
    assert off.phase("eval")(len)("ab") == off.rollout()(len)("ab") == 2
    off.close()
    assert (off.port, off.metrics(), off.state_dict(), off.report()) == (None, {}, {}, "")
    assert (off.snapshot().steps, off.snapshot().errors, warnings(), list(tmp_path.iterdir())) == (
        0,
        0,
        [],
        [],
    )


def test_kinds_of_step_with_one_shape_and_one_fingerprint_are_counted_apart(clock):
    """Neither makes an autograd node, so only its kind tells one pass from three."""
    core = opened(model := layer())
    for _ in range(10):
        for kind, passes in (("prefill", 3), ("decode", 1)):
            core.recorder.begin_step(batch := rows(), kind=kind)
            with torch.no_grad():
                for _ in range(passes):
                    model(batch)
            clock.sleep(passes)
            core.recorder.end_step()
    details = core.details()
    flops = {kind: sums.model_flops for kind, sums in details.reading.by_kind.items() if sums.steps}
    assert flops == {"prefill": 30 * FORWARD, "decode": 10 * FORWARD}
    assert details.reading.sums.model_flops == 40 * FORWARD and details.flops_exact


def test_a_further_call_adds_samples_only_if_its_batch_is_new(clock):
    core = opened(model := layer())
    for is_new_batch in (False, True):
        core.recorder.begin_step(batch := rows())
        core.recorder.add_call(batch, is_new_batch=is_new_batch)
        (model(batch) + model(batch)).sum().backward()
        core.recorder.end_step()
    sums = core.details().reading.sums
    assert (sums.steps, sums.samples, sums.model_flops) == (2, 8 + 16, 4 * LIN)


def test_recent_figures_are_those_that_trackers_get(clock):
    core = opened()
    for seconds in (2, 1, 1):
        core.recorder.begin_step(None, Overrides(tokens=50, flops=LIN))
        clock.sleep(seconds)
        core.recorder.end_step()
    assert core.recent() == pytest.approx(
        {"mfu": 0.1, "tflops_per_second": LIN / 1e12, "tokens_per_second": 50, "goodput": 2 / 4}
    )


def test_what_mfu_meter_run_needs_before_the_script_starts_imports_no_library():
    script = (
        "import sys, mfu_meter.script.instrument; print({'torch', 'prometheus_client'} & set(sys.modules))"
    )
    assert run_python("-c", script, imported=NOTHING).stdout.strip() == "set()"
