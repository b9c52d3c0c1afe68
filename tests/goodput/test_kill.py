"""Real processes, real signals, and a stopwatch that knows nothing of the meter."""

import signal
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from tests.support.programs import TRAINERS, run_python, start_python
from tests.support.time import eventually

SCRIPT = Path(__file__).with_name("killable.py")


def diary():
    lines = (
        Path("stopwatch.txt").read_text().splitlines(keepends=True) if Path("stopwatch.txt").exists() else []
    )
    return [(line.split()[0], float(line.split()[1])) for line in lines if line.endswith("\n")]


def step_seconds(entries):
    begins, ends = ([at for what, at in entries if what == edge] for edge in ("begin", "end"))
    return [end - begin for begin, end in zip(begins, ends, strict=False)]


def after_first_step(entries):
    ends = [at for what, at in entries if what == "end"]
    return ends[-1] - ends[0]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
@pytest.mark.parametrize("way", ["plain", "lightning"])
def test_goodput_across_a_kill_matches_a_stopwatch(way, how):
    with start_python(SCRIPT, way, 100_000, imported=TRAINERS) as first:
        try:
            eventually(lambda: first.poll() is not None or len(step_seconds(diary())) >= 55, 300)
        finally:
            first.send_signal(how)
        first.communicate()
    before = diary()
    run_python(SCRIPT, way, 50, imported=TRAINERS)
    after = diary()[len(before) :]

    saved = [what for what, _ in before].index("saved")
    kept = before[:saved], after  # but for the first step of each, which is start-up
    asleep, in_all = sum(sum(step_seconds(each)[1:]) for each in kept), sum(map(after_first_step, kept))
    wall = after[-1][1] - before[0][1]
    totals = read_job("run").totals
    lost, downtime = (totals.by_phase[phase].seconds for phase in ("lost", "downtime"))
    assert totals.restarts == 1
    # The stopwatch has only the sleep in each step. On a quiet machine the two bounds are a point or two apart.
    assert asleep / wall - 0.025 < totals.goodput < in_all / wall + 0.01
    # Steps since the ledger was last written cannot be told from downtime.
    assert lost + downtime == approx(after[0][1] - before[saved][1], rel=0.05)
    assert 0 < lost <= before[-1][1] - before[saved][1] + 0.2


ENDINGS = {
    "pass": "finished",
    "sys.exit(0)": "finished",
    "try: sys.exit(1)\nexcept SystemExit: step()": "finished",
    "1 / 0": "failed",
    "sys.exit('out of data')": "failed",
    "try: 1 / 0\nfinally: meter.close()": "failed",
    "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); signal.raise_signal(signal.SIGTERM)": "stopped",
    "signal.signal(signal.SIGTERM, lambda *_: meter.close()); signal.raise_signal(signal.SIGTERM)": "stopped",
}


@pytest.mark.slow
def test_a_run_is_finished_only_if_nothing_cut_it_short():
    """Each ending in a fork of its own, since importing torch takes longer than all of them."""
    script = f"""
import os, signal, sys
from mfu_meter import Meter

def step():
    with meter.step(flops=1e6): pass

for index, ending in enumerate({list(ENDINGS)!r}):
    if os.fork() == 0:
        meter = Meter(run_dir=str(index), peak_flops=1e9)
        step()
        exec(ending)
        break
    os.wait()
"""
    run_python("-c", script)
    assert [read_job(str(index)).status for index in range(len(ENDINGS))] == list(ENDINGS.values())
