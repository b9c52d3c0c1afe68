"""How a run ended, as its ledger has it."""

import json
import signal
from contextlib import suppress

import pytest

from mfu_meter import Meter
from mfu_meter.cli.arguments import read_job
from tests.support.jobs import Attempt, ledger_in
from tests.support.programs import run_python

# One process imports torch, and forks a child for each ending. The endings stand at its top level.
SCRIPT = """
import json, multiprocessing, os, sys, threading, torch, mfu_meter

def train(folder):
    global model
    mfu_meter.attach(model := torch.nn.Linear(4, 4), run_dir=folder, peak_flops=1e12)
    model(torch.ones(2, 4)).sum().backward()

def is_child(folder):
    if child := os.fork():
        return not os.waitpid(child, 0)
    return not train(folder)

def main(status=None):
    return status

def diverge():
    raise SystemExit("the loss is NaN")

def work(folder, ending):
    train(folder)
    exec(ending)

mfu_meter.attach
"""
ENDINGS = [
    ("sys.exit()", "finished"),
    ("sys.exit(1)", "failed"),
    ("exit(0)", "finished"),
    ("exit(1)", "failed"),
    ("quit('the loss is NaN')", "failed"),
    ("raise SystemExit", "finished"),
    ("raise SystemExit(0)", "finished"),
    ("raise SystemExit(2)", "failed"),
    ("raise SystemExit('the loss is NaN')", "failed"),
    ("raise SystemExit(f'the loss is {main()}')", "ended"),
    ("raise SystemExit(main())", "ended"),
    ("raise SystemExit(main(1))", "ended"),
    ("diverge()", "ended"),
    ("raise KeyError", "failed"),
    ("(other := threading.Thread(target=sys.exit, args=[1])).start(); other.join(); exit()", "finished"),
]
IN_A_WORKER = [
    ("pass", True),
    ("sys.exit(0)", True),
    ("raise SystemExit(3)", False),
    ("raise KeyError", False),
]


def finished(folder):
    return json.loads((folder / "ledger.json").read_text())["finished"]


@pytest.mark.slow
def test_a_meter_that_is_left_open(tmp_path):
    lines = [f"if is_child('{index}'): {ending}" for index, (ending, *_) in enumerate(ENDINGS)]
    lines += [
        f"(worker := multiprocessing.get_context('fork').Process(target=work, args=('w{index}', {ending!r})))"
        ".start(); worker.join()"
        for index, (ending, _) in enumerate(IN_A_WORKER)
    ]
    lines += ["train('caught')", "try: sys.exit(1)", "except SystemExit: pass"]
    (tmp_path / "endings.py").write_text(SCRIPT + "\n".join(lines))
    run_python("endings.py")
    found = [(ending, read_job(str(index)).status) for index, (ending, _) in enumerate(ENDINGS)]
    assert found == ENDINGS
    assert [
        (ending, finished(tmp_path / f"w{i}")) for i, (ending, _) in enumerate(IN_A_WORKER)
    ] == IN_A_WORKER
    assert finished(tmp_path / "caught")


@pytest.mark.parametrize(("status", "has_finished"), [(0, True), (4, False)])
def test_run_sees_the_status_itself(tmp_path, status, has_finished):
    script = "import torch\nmodel = torch.nn.Linear(4, 4)\noptimizer = torch.optim.SGD(model.parameters())\n"
    script += f"model(torch.ones(4)).sum().backward()\noptimizer.step()\nexec('raise SystemExit({status})')"
    (tmp_path / "train.py").write_text(script)
    done = run_python("-m", "mfu_meter", "run", "--run-dir", "run", "train.py", status=status)
    assert (finished(tmp_path / "run"), "taken to have" in done.stderr) == (has_finished, False)


@pytest.mark.parametrize(
    ("error", "failed", "has_finished", "is_assumed"),
    [
        (StopIteration, None, True, False),
        (KeyboardInterrupt, None, False, True),
        (KeyError, None, False, True),
        (type("Exit", (RuntimeError,), {"exit_code": 0}), None, True, False),  # as Click's
        (KeyError, False, True, False),
        (StopIteration, True, False, False),
    ],
)
def test_closing_while_an_exception_is_handled(
    clock, tmp_path, warnings, error, failed, has_finished, is_assumed
):
    meter = Attempt(clock).meter
    try:
        raise error
    except error:
        meter.close(failed=failed)
    assert ledger_in(tmp_path / "run")["finished"] == has_finished
    assert [error.__name__ in text and "close(failed=False)" in text for text in warnings()] == [
        True
    ] * is_assumed


def test_a_with_block_that_a_loops_end_passes_through_has_finished(clock, tmp_path):
    with suppress(StopIteration), Attempt(clock).meter:
        next(iter([]))
    assert ledger_in(tmp_path / "run")["finished"]


@pytest.mark.parametrize("failed", [None, False])
def test_closing_in_a_signal_handler(clock, tmp_path, warnings, failed):
    class Handler:
        def __call__(self, number, frame):
            meter.close(failed=failed)

    meter, before = Attempt(clock).meter, signal.signal(signal.SIGUSR1, Handler())
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (read_job("run").status, warnings()) == ("stopped" if failed is None else "finished", [])


def test_the_first_close_settles_it(tmp_path):
    with Meter(run_dir=tmp_path, flops_per_step=1e9) as meter:
        with meter.step():
            pass
        meter.close(failed=True)
    assert not ledger_in(tmp_path)["finished"]
