"""The simulated card is what other tests take for the truth, so it is held against arithmetic here."""

import ctypes
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.card import build
from tests.card.state import SM_HERTZ
from tests.support.programs import run_python

LACKING = "import ctypes; ctypes.CDLL('libcuda.so.1').cublasDgeqrfBatched()"


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("multiply", "products"),
    [
        (lambda: torch.empty(16, 32) @ torch.empty(32, 64), 1),
        (lambda: torch.nn.functional.linear(half(16, 32), half(64, 32), half(64)), 1),
        (lambda: half(5, 16, 32) @ half(5, 32, 64), 5),
    ],
)
def test_cublas_tallies_what_it_is_asked_for(card, on_card, multiply, products):
    multiply()
    assert card.cublas_flops == products * 2 * 16 * 32 * 64


def test_a_graph_runs_at_each_replay_and_not_at_its_capture(card, on_card):
    square = half(64, 64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        square @ square
    assert (card.graphs_captured, card.cublas_flops) == (1, 0)
    graph.replay(), graph.replay()
    assert card.cublas_flops == 2 * 2 * 64**3


@pytest.mark.parametrize(("waits", "seconds"), [(False, 2), (True, 3)])
def test_streams_overlap_unless_one_waits_for_the_other(card, on_card, waits, seconds):
    side, began = torch.cuda.Stream(), on_card.as_time().monotonic()
    torch.cuda._sleep(int(1 * SM_HERTZ))
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(int(2 * SM_HERTZ))
    assert card.synchronisations == 0
    torch.cuda.synchronize()
    assert (on_card.as_time().monotonic() - began, card.synchronisations) == (approx(seconds, abs=1e-3), 1)


def test_a_call_that_it_lacks_is_an_error_and_a_complaint(card):
    assert ctypes.CDLL(build.DRIVER).cublasDgeqrfBatched() != 0
    assert card.take_complaints() == ["cublasDgeqrfBatched has no stand-in; write one in tests/card/"]


def test_a_program_that_ignores_such_an_error_fails(card):
    assert "cublasDgeqrfBatched" in run_python("-c", LACKING, on_gpu=True, status=70).stderr


def pytest_with_our_fixtures(source, **options):
    Path("test_it.py").write_text(source)
    return run_python("-m", "pytest", "-p", "tests.conftest", "-rs", "test_it.py", **options).stdout


@pytest.mark.slow
def test_so_does_a_test(card):
    said = pytest_with_our_fixtures(f"def test_it(): {LACKING}", on_gpu=True, status=1)
    assert "the simulated card complains: ['cublasDgeqrfBatched" in said


@pytest.mark.parametrize(("needs_card", "status", "outcome"), [("", 0, "1 skipped"), ("1", 1, "1 error")])
def test_without_a_compiler_its_tests_say_so(card, needs_card, status, outcome):
    without = {"PATH": "", "NEEDS_CARD": needs_card}
    source = f"import os\ndel os.environ['{build.VARIABLE}']\ndef test_it(card): pass"
    said = pytest_with_our_fixtures(source, env=without, status=status)
    assert outcome in said and "needs the simulated card, but g++ is not installed" in said
