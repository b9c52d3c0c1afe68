"""`make gpu-check` itself, on cases that are made to go wrong."""

import random
import re
import time
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pytest import approx

from benchmarks import whole_run
from benchmarks.gpu_check.__main__ import output_path, parse_arguments
from benchmarks.gpu_check.cases import Case, run_in_turn
from benchmarks.gpu_check.wheels import unpack_missing
from tests.support.programs import ROOT, run_python

HEADER = """
import atexit, os, signal, time
import pytest

@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
"""


def write_cases(source):
    Path("pytest.ini").write_text("[pytest]\nmarkers =\n gpu\n exclusive\n")
    Path("test_cases.py").write_text(HEADER + source)


def results(source, *names, deadline_seconds=300, case_seconds=300):
    write_cases(source)
    cases = [Case(f"test_cases.py::test_{name}", str(Path.cwd())) for name in names]
    run_in_turn(cases, time.monotonic() + deadline_seconds, case_seconds)
    return [(case.outcome, case.reason) for case in cases]


def test_a_case_that_breaks_its_process_costs_no_other_its_result():
    source = """
broken = []
def test_poisons():
    broken.append(True)
    raise RuntimeError("illegal memory access")
def test_needs_a_sound_process():
    assert not broken
def test_crashes():
    os.kill(os.getpid(), signal.SIGKILL)
def test_leaves_quietly():
    os._exit(0)
def test_crashes_at_exit():
    atexit.register(os._exit, 3)
"""
    assert results(
        source, "poisons", "needs_a_sound_process", "crashes", "leaves_quietly", "crashes_at_exit"
    ) == [
        ("failed", "RuntimeError: illegal memory access"),
        ("passed", ""),
        ("failed", "its process died of signal 9 (Killed)"),
        ("failed", "its process exited with status 0"),
        ("failed", "its process exited with status 3 after the test"),
    ]


def test_a_case_that_hangs_is_killed_and_the_next_one_runs():
    # Dating its last report an hour back stands for an hour's hang, with no short limit for a busy machine to trip.
    source = """
def test_hangs(request):
    os.utime(request.config.getoption("events"), (0, time.time() - 3600))
    time.sleep(600)
def test_next():
    pass
"""
    assert results(source, "hangs", "next") == [("failed", "its process hung for 300 s"), ("passed", "")]


def test_the_deadline_names_what_did_not_run():
    source = "def test_slow(): time.sleep(600)\ndef test_next(): pass"
    assert results(source, "slow", "next", deadline_seconds=0.5) == [
        ("not run", "the time was up while it ran"),
        ("not run", "the time was up before its turn"),
    ]


@pytest.mark.slow
def test_a_rehearsal_says_so_and_fails_if_a_case_does():
    write_cases("""
@pytest.mark.exclusive
def test_measures(device, record_property):
    record_property("step time", "3 ms")
def test_fails(device):
    raise OSError(f"a | b in {__file__} on {os.uname().nodename}")
def test_lacks_a_library(device):
    pytest.importorskip("no_such_library")
def test_is_no_case():
    pass
""")
    Path("test_unimportable.py").write_text("import no_such_dependency")
    arguments = (".", "--benchmark-seconds=0", "--output=out/page.md")
    done = run_python("-m", "benchmarks.gpu_check", *arguments, status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    text = Path("out/page.md").read_text()
    assert text == done.stdout and text.startswith("# CPU rehearsal")
    assert "1 passed, 2 failed, 1 skipped, 0 not run" in text
    rows = {row.split(" | ")[0].split("`")[-2]: row for row in text.splitlines() if row.startswith("| `")}
    assert list(rows) == ["unimportable", "measures[cpu]", "fails[cpu]", "lacks_a_library[cpu]"]
    assert "no_such_dependency" in rows["unimportable"] and "no_such_library" in rows["lacks_a_library[cpu]"]
    assert rows["measures[cpu]"].endswith("| step time 3 ms |")
    assert rows["fails[cpu]"].endswith(r"| OSError: a \| b in test_cases.py on HOST |")


def test_only_a_whole_run_on_a_gpu_writes_to_the_docs():
    assert output_path(parse_arguments([]), "cuda") == ROOT / "docs/gpu-results.md"
    assert output_path(parse_arguments([]), "cpu") is None
    assert output_path(parse_arguments([]), "simulated") is None
    for partial in (["-k", "attention"], ["tests/gpu/test_loops.py"], ["--benchmark-seconds=0"]):
        assert output_path(parse_arguments(partial), "cuda") is None


def test_the_simulated_card_is_not_passed_off_as_a_gpu(card):
    write_cases("def test_runs(device): pass")
    done = run_python("-m", "benchmarks.gpu_check", ".", "--benchmark-seconds=0", on_gpu=True)
    assert done.stdout.startswith("# Rehearsal of the GPU check on the simulated card\n\n**No GPU was found.")
    assert "`runs[cuda]` | passed" in done.stdout


def test_only_the_packages_that_are_missing_are_unpacked():
    for name in ("pytest", "prometheus_client", "not_installed"):
        with zipfile.ZipFile(f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    unpack_missing(Path(), "lent")
    assert [path.name for path in Path("lent").iterdir()] == ["not_installed.py"]


def test_the_list_of_wheels_lacks_no_dependency():
    def needs(name):
        requirements = map(Requirement, metadata.requires(name) or [])
        return {canonicalize_name(each.name) for each in requirements if each.marker is None}

    listed = set(
        re.findall(r"^[\w-]+$", (ROOT / "benchmarks/gpu_check/wheels.txt").read_text(), re.MULTILINE)
    )
    never_imported = {"pillow", "pytorch-lightning"}
    needed = set().union(*map(needs, [*listed, "mfu-meter"]))
    assert needed - listed - needs("torch") - never_imported == {"torch", "numpy"}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_fills_a_row(place):
    cells = whole_run.compare((1, 64, 8, 1), torch.device(place), seconds=0)
    row = dict(zip(whole_run.COLUMNS[1:], cells, strict=True))
    for way in ("Control", "`MFUCallback`", "`ThroughputMonitor`"):
        assert re.fullmatch(r"[+-][\d.]+% ± [\d.]+%", row[way])
    assert re.fullmatch(r"[+-][\d.]+ ± [\d.]+ ms", row["A scrape"]) and row["Pairs"] == "6"


def test_the_benchmarks_interval_holds_the_median():
    """Of 100 values, 40 to 60 are below the true median with a binomial chance of 96%, and 41 to 59 with 94%."""
    assert whole_run.median_and_error(random.Random(0).sample(range(1, 101), 100)) == approx(
        (50.5, (61 - 40) / 2)
    )
