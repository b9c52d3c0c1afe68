"""What the card says, through the real binding and a stand-in library. The clock is fake."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from prometheus_client import CollectorRegistry
from pytest import approx

from mfu_meter import Meter
from mfu_meter.base.pipeline import Pipeline
from mfu_meter.cli import main
from mfu_meter.hardware import peak, sampler
from mfu_meter.hardware.telemetry import LoopProgress, Sample, Tally
from mfu_meter.report.as_json import report_data
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from tests.support import nvml
from tests.support.lin import LIN, Loop
from tests.support.nvml import GIB, OTHER, OWN, SLICE, sample, sampler_of, train_on
from tests.support.programs import NOTHING, run_python, value
from tests.support.time import eventually

WATTS, TOKENS = 400, 1000


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return nvml.installed_driver(monkeypatch, tmp_path)


class Run:
    """Steps of 1 s and 1,000 tokens at 400 W, each followed by a sample. The first takes no time."""

    def __init__(self, clock, driver, uuid=OWN, state=None, **options):
        self.clock, self.driver, self.uuid, self.loop = clock, driver, uuid, Loop(clock)
        self.registry = CollectorRegistry()
        self.meter = Meter(peak_flops=10 * LIN, registry=self.registry, **options)
        if state:
            self.meter.load_state_dict(state)
        with self.meter.step(tokens=TOKENS):
            self.loop.model(torch.ones(8, 64, requires_grad=True)).sum().backward()
        with self.meter.phase("eval"):  # which keeps this sample out of the means
            sample(self.meter)

    def steps(self, count):
        for _ in range(count):
            with self.meter.step(tokens=TOKENS):
                self.loop.model(torch.ones(8, 64, requires_grad=True)).sum().backward()
                self.spend(1)
            sample(self.meter)
        return self

    def spend(self, seconds, watts=WATTS):
        self.clock.sleep(seconds)
        self.driver.draw(seconds * watts, self.uuid)

    def details(self):
        return self.meter._core.details()

    def data(self):
        return report_data(Job([self.details()]))

    def series(self):
        samples = (each for family in self.registry.collect() for each in family.samples)
        return [each for each in samples if each.name.startswith("mfu_meter_gpu_")]


def test_the_figures_are_those_of_the_card_with_the_devices_uuid(clock, driver, warnings, capsys):
    run = Run(clock, driver, run_dir="run")
    driver.cards[OTHER].utilization = 3
    driver.draw(10**6, OTHER)
    driver.cards[OWN].used_bytes = 70 * GIB
    run.steps(5)
    driver.cards[OWN].used_bytes = 60 * GIB
    run.steps(5).meter.close()
    series = run.series()
    assert run.meter.snapshot().joules == value(series, "gpu_energy_joules_total") == 10 * WATTS
    assert (value(series, "gpu_utilization_ratio"), value(series, "gpu_memory_used_bytes")) == (1, 60 * GIB)
    assert (value(series, "gpu_throttled", reason="none"), len(series)) == (0, 4)
    assert main(["report", "run", "--json", "a.json", "--html", "a.html"]) == 0
    text = capsys.readouterr().out
    assert "MFU 10.0%   GPU utilisation 100%   goodput" in text and "up to 70.0 of 80.0 GiB" in text
    assert "Energy  4 kJ, 400 W per GPU, 2.5 tokens per joule" in text
    with open("a.json") as data, open("a.html") as page:
        assert json.load(data)["joules"] == 10 * WATTS and "<b>100%</b>GPU utilisation" in page.read()
    assert (driver["users"], sampler_of(run.meter)._thread.is_alive(), warnings()) == (0, False, [])


def test_a_pause_costs_energy_and_does_not_lower_the_utilisation_beside_mfu(clock, driver):
    run = Run(clock, driver).steps(4)
    with run.meter.phase("checkpoint"):
        driver.cards[OWN].utilization = 0
        run.spend(8, watts=100)
        sample(run.meter)
    driver.cards[OWN].utilization = 50
    data = run.steps(4).data()
    assert (data["gpu_utilization"], data["tokens_per_joule"]) == (0.75, 8 * TOKENS / (8 * WATTS + 800))


def test_a_step_under_way_does_not_lower_tokens_per_joule(clock, driver):
    run = Run(clock, driver).steps(2)
    with run.meter.step(tokens=TOKENS):
        run.spend(0.9)
        sample(run.meter)
        assert (run.data()["joules"], run.data()["tokens_per_joule"]) == (approx(2.9 * WATTS), TOKENS / WATTS)


def test_after_a_resume_joules_and_tokens_are_of_the_same_process(clock, driver):
    first = Run(clock, driver, run_dir="run").steps(20)
    state = first.meter.state_dict()
    first.meter.close(failed=True)
    first.spend(100)  # another job has the card
    second = Run(clock, driver, state=state, run_dir="run").steps(5)
    data = second.data()
    assert (data["restarts"], data["joules"], data["tokens_per_joule"]) == (1, 5 * WATTS, TOKENS / WATTS)
    assert "2 kJ since the restart" in second.meter.report()


def test_tokens_count_from_a_sample_that_has_seen_the_first_step_and_without_earlier_prompts():
    tally = Tally()
    tally.add(0, Sample(joules=0), LoopProgress(has_begun=False, trains=False))
    tally.add(1, Sample(joules=100), LoopProgress(tokens=70, generated_tokens=10, trains=False))
    tally.add(5, Sample(joules=500), LoopProgress(tokens=200, generated_tokens=50))
    got = tally.figures()
    assert (got.joules, got.token_joules, got.tokens, got.generated_tokens) == (500, 400, 200, 40)


def test_a_run_shorter_than_the_counters_updates_has_no_energy(clock, driver):
    run = Run(clock, driver)
    run.meter.close()
    assert (run.meter.snapshot().joules, run.data()["tokens_per_joule"]) == (None, None)


def ranks_of(*details):
    return [replace(each, rank=rank, world_size=len(details)) for rank, each in enumerate(details)]


def test_a_card_that_ranks_share_counts_once(clock, driver):
    one = Run(clock, driver).steps(10).details()
    shared, apart = (report_data(Job(ranks_of(one, replace(one, gpu_uuid=uuid)))) for uuid in (OWN, OTHER))
    assert (shared["joules"], shared["tokens_per_joule"]) == (10 * WATTS, 2 * TOKENS / WATTS)
    assert (apart["joules"], apart["tokens_per_joule"]) == (2 * 10 * WATTS, TOKENS / WATTS)


def test_a_rank_without_nvml_adds_no_tokens_and_leaves_the_jobs_energy_unknown(clock, driver):
    one = Run(clock, driver).steps(10).details()
    ranks = ranks_of(one, replace(one, gpu_uuid=OTHER, telemetry=None))
    assert (Job(ranks).gpus.joules, Job(ranks).gpus.tokens_per_joule) == (None, TOKENS / WATTS)
    staged = [
        replace(each, reading=replace(each.reading, pipeline=Pipeline((each.rank,), 2, 2, 4, (1,))))
        for each in ranks
    ]
    assert Job(staged).gpus.tokens_per_joule is None


def test_closing_one_meter_leaves_nvml_to_the_others_in_the_process(clock, driver):
    import pynvml

    pynvml.nvmlInit()
    first, second = Run(clock, driver).steps(2), Run(clock, driver, run="b")
    first.meter.close()
    second.steps(3).meter.close()
    assert [run.meter.snapshot().joules for run in (first, second)] == [2 * WATTS, 3 * WATTS]
    assert driver["users"] == 1
    pynvml.nvmlShutdown()


@pytest.mark.parametrize(
    ("bits", "reason"),
    [
        (nvml.IDLE, "none"),
        (nvml.POWER_CAP, "power_cap"),
        (nvml.SW_THERMAL | nvml.POWER_CAP, "thermal"),
        (nvml.HW_THERMAL | nvml.HW_SLOWDOWN, "thermal"),
        (nvml.POWER_BRAKE | nvml.HW_SLOWDOWN, "hardware_slowdown"),
    ],
)
def test_each_reason_for_a_low_clock(clock, driver, bits, reason):
    driver.cards[OWN].reasons = bits
    assert value(Run(clock, driver).series(), "gpu_throttled", reason=reason) == (reason != "none")


def test_an_old_driver_is_asked_by_the_old_names(clock, monkeypatch, tmp_path, warnings):
    driver = nvml.installed_driver(monkeypatch, tmp_path, "-DOLD_DRIVER")
    driver.cards[OWN].reasons = nvml.POWER_CAP
    series = Run(clock, driver).series()
    assert value(series, "gpu_throttled", reason="power_cap") == 1
    assert (value(series, "gpu_memory_used_bytes"), warnings()) == (60.5 * GIB, [])


@pytest.mark.parametrize(
    ("cards", "cause", "gain"),
    [
        ([(0, 2000), (nvml.SW_THERMAL, 1500)], "heat", 0.25),
        ([(nvml.POWER_CAP, 1000), (nvml.HW_SLOWDOWN, 1600)], "a hardware slowdown", 0.2),
        ([(nvml.POWER_CAP, 1700), (nvml.POWER_CAP, 1400)], "its power cap", 0.3),
        ([(nvml.POWER_CAP, 1000)], "its power cap", 0.5),
        ([(nvml.POWER_CAP, 1600), (nvml.POWER_CAP, 1500)], None, 0),  # as healthy cards under load are
        ([(nvml.POWER_CAP, 1500)], None, 0),
        ([(0, 2000), (nvml.IDLE, 300)], None, 0),
    ],
)
def test_the_finding_names_the_throttled_rank(clock, driver, monkeypatch, cards, cause, gain):
    details = []
    for uuid, (bits, megahertz) in zip((OTHER, OWN), cards, strict=False):
        train_on(monkeypatch, uuid)
        driver.cards[uuid].reasons, driver.cards[uuid].clock = bits, megahertz
        run = Run(clock, driver, uuid).steps(5)
        details.append(replace(run.details(), hostname=f"node-{len(details)}"))
        run.meter.close()
    found, last = findings_of(Job(ranks_of(*details))), len(cards) - 1
    assert [(each.title, each.gain) for each in found] == (
        [(f"The GPU of rank {last} on node-{last} is throttled", approx(gain))] if cause else []
    )
    assert all(f"held down by {cause} for 100.0% of train time" in each.evidence for each in found)


def test_a_moment_of_heat_is_no_finding(clock, driver):
    run = Run(clock, driver).steps(19)
    driver.cards[OWN].reasons, driver.cards[OWN].clock = nvml.SW_THERMAL, 1000
    assert run.steps(1).data()["findings"] == [] and "heat for up to 5%" in " ".join(
        run.meter.report().split()
    )


def test_a_mig_slice_has_only_its_memory(clock, driver, monkeypatch, warnings):
    train_on(monkeypatch, SLICE)
    run = Run(clock, driver, SLICE).steps(3)
    assert ([each.name for each in run.series()], warnings()) == (["mfu_meter_gpu_memory_used_bytes"], [])


@pytest.mark.parametrize("code", [nvml.NOT_SUPPORTED, nvml.NO_PERMISSION])
def test_a_call_that_the_card_lacks_costs_only_its_own_figure(clock, driver, warnings, code):
    driver["energy_error"] = code
    data = Run(clock, driver).steps(3).data()
    assert (data["joules"], data["tokens_per_joule"], data["gpu_utilization"], warnings()) == (
        None,
        None,
        1,
        [],
    )


@pytest.mark.parametrize(
    ("lack", "warns"),
    [
        ("binding", False),
        ("library", False),
        ("driver", False),
        ("slice", False),
        ("whole card", False),
        ("uuid", True),
        ("matching driver", True),
    ],
)
def test_without_an_answer_all_is_absent(clock, driver, monkeypatch, warnings, lack, warns):
    import pynvml

    def no_library(name):
        raise OSError(name)

    if lack == "binding":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif lack == "library":
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "CDLL", no_library)
    driver["init_error"] = {"driver": nvml.DRIVER_NOT_LOADED, "matching driver": nvml.VERSION_MISMATCH}.get(
        lack, 0
    )
    driver.cards[OWN].mig_mode = lack == "whole card"
    train_on(monkeypatch, {"slice": "MIG-1234", "uuid": "GPU-ffff"}.get(lack, OWN))
    run = Run(clock, driver).steps(3)
    run.meter.close()
    got = run.meter.snapshot()
    assert (got.joules, got.mfu, run.series(), driver["users"]) == (None, approx(0.1), [], 0)
    assert len(warnings()) == got.errors == warns and "GPU utilisation" not in run.meter.report()


def test_while_calls_fail_their_figures_are_absent_and_no_energy_is_lost(clock, driver, warnings):
    run = Run(clock, driver).steps(2)
    driver["device_error"] = nvml.GPU_IS_LOST
    assert (run.steps(3).series(), run.meter.snapshot().joules) == ([], None)
    driver["device_error"] = 0
    data = run.steps(1).data()
    assert (data["joules"], data["tokens_per_joule"]) == (6 * WATTS, TOKENS / WATTS)
    assert len(warnings()) == run.meter.snapshot().errors == 1 and "GPU is lost" in warnings()[0]


def test_a_counter_that_starts_again_gives_no_energy(clock, driver):
    run = Run(clock, driver).steps(2)
    driver.cards[OWN].millijoules = 0
    assert (run.steps(2).data()["joules"], run.data()["tokens_per_joule"]) == (None, None)


def test_a_call_that_hangs_holds_up_neither_steps_nor_scrapes_nor_closing(
    clock, driver, monkeypatch, warnings
):
    run = Run(clock, driver).steps(2)
    driver["hangs"] = 1
    try:
        sampler_of(run.meter)._wake.put(None)
        eventually(lambda: driver["is_hanging"])
        run.loop.steps(run.meter, 3)
        assert run.meter.snapshot().joules == 2 * WATTS
        monkeypatch.setattr(sampler, "_STALE_SECONDS", 0)
        monkeypatch.setattr(sampler, "_CLOSING_SECONDS", 0.05)
        assert run.series() == []
        run.meter.close()
        assert (run.meter.snapshot().steps, run.meter.snapshot().joules, driver["is_hanging"]) == (6, None, 1)
        assert len(warnings()) == 1 and "no answer" in warnings()[0]
    finally:
        driver["hangs"] = 0
        sampler_of(run.meter)._thread.join()


def test_a_cpu_run_has_no_sampler(clock):
    Loop(clock).steps(meter := Meter(peak_flops=10 * LIN), 3)
    assert (sampler_of(meter), meter.snapshot().joules) == (None, None)


def test_a_process_that_turns_out_to_use_several_devices_has_no_figures(clock, monkeypatch, tmp_path):
    set_devices = peak.Peaks.set_devices
    run = Run(clock, nvml.installed_driver(monkeypatch, tmp_path)).steps(2)
    first, peaks = sampler_of(run.meter), run.meter._core.recorder.records.peaks
    set_devices(peaks, {torch.device("cuda", 0), torch.device("cuda", 1)})
    first._thread.join()
    assert (run.meter.snapshot().joules, run.series(), run.driver["users"]) == (None, [], 0)


SCRIPT = """
import os, threading, time
import pytest
from mfu_meter import Meter
from mfu_meter.hardware import nvml
from tests.support.device import pretend_card
from tests.support.lin import layer, rows
from tests.support.nvml import Driver
from tests.support.time import eventually

def fork():
    if not (child := os.fork()):
        joules = meter.snapshot().joules
        meter.close()
        os._exit(10 * (joules is not None) + driver["is_hanging"])
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

driver = Driver("libnvidia-ml.so.1")
pretend_card(pytest.MonkeyPatch(), "NVIDIA H200", has_nvml=True)
meter = Meter(model := layer())
with meter.step():
    model(rows()).sum().backward()
eventually(lambda: driver.draw(1) or meter.snapshot().joules)

driver["hangs"], usual, nvml._LONGEST_FORK_DELAY_SECONDS = 1, nvml._LONGEST_FORK_DELAY_SECONDS, 60
eventually(lambda: driver["is_hanging"])
threading.Timer(0.2, driver.__setitem__, ("hangs", 0)).start()
print("after a slow call", fork())

driver["hangs"], nvml._LONGEST_FORK_DELAY_SECONDS = 1, usual
eventually(lambda: driver["is_hanging"])
print("in a hung call", fork())
"""


@pytest.mark.slow
def test_a_real_process_finds_the_library_forks_between_calls_and_exits_though_one_hangs(tmp_path):
    pytest.importorskip("pynvml")
    nvml.compiled(tmp_path)
    done = run_python("-c", SCRIPT, env={"LD_LIBRARY_PATH": str(tmp_path)}, imported=NOTHING)
    assert done.stdout == "after a slow call 0\nin a hung call 1\n" and "no answer in 1 s" in done.stderr
