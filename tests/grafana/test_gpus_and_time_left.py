"""The row of GPU telemetry without DCGM, and the time left, on real meters and a stand-in for NVML."""

import pytest
from pytest import approx

from tests.grafana.boards import View
from tests.grafana.recording import END, EPOCH, SCRAPES, Recording
from tests.support import lin, nvml
from tests.support.nvml import GIB, OTHER, OWN

START, STEPS = END - 450, 450


def train(process, driver, uuid, watts, until=END, after_step=lambda: None):
    """Steps of 1 s and 1,000 tokens, each followed by a sample."""
    while process.clock.now < until:
        with process.meter.step(tokens=1000):
            process.model(lin.rows()).sum().backward()
            process.sleep(1)
            process.optimizer.step()
        driver.draw(watts, uuid)
        after_step()
        nvml.sample(process.meter)


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """Ranks 0 and 1 share a card at 600 W. Rank 2 has one at 300 W, which is hot in every other scrape."""
    recording, folder = Recording(), tmp_path_factory.mktemp("gpus")
    with pytest.MonkeyPatch.context() as patch:
        driver = nvml.installed_driver(patch, folder)
        hot = driver.cards[OTHER]
        hot.utilization, hot.used_bytes, driver.cards[OWN].reasons = 50, 20 * GIB, nvml.POWER_CAP
        driver["has_gpm"], hot.clock, hot.tensor_permille = 1, 915, 400
        driver.cards[OWN].clock, driver.cards[OWN].tensor_permille = 1830, 600
        options = {"start": START, "total_steps": STEPS + 1000, "price_per_hour": 3.6}
        for rank, (uuid, watts) in enumerate([(OWN, 600), (OWN, 600), (OTHER, 300)]):
            nvml.train_on(patch, uuid, "NVIDIA H100 80GB HBM3")
            ways = ["scraped", "pushed"] if rank == 0 else ["scraped"]
            with recording.process(run="a", rank=rank, ranks=3, gpu=uuid, ways=ways, **options) as process:

                def heat(clock=process.clock):
                    hot.reasons = nvml.SW_THERMAL * (int(clock.now) // 15 % 2)

                train(process, driver, uuid, watts, after_step=heat)
        with recording.process(run="crashed", gpu=OTHER, ways=["pushed"], **options) as process:
            train(process, driver, OTHER, 300, until=START + 30)
        with recording.process(run="both", gpu="GPU-9", **options | {"start": END - 90}) as process:
            train(process, driver, OTHER, 300)
    for field, value in (("POWER_USAGE", 310), ("FB_USED", 1024)):
        recording.put(f"DCGM_FI_DEV_{field}", {"job": "dcgm", "UUID": "GPU-9"}, range(SCRAPES), value)
    with recording.served(folder) as url:
        yield lambda run, **chosen: View(url, "run", EPOCH + END, 300, run=run, **chosen)


def test_the_row_works_from_nvml_and_counts_a_shared_card_once(view):
    board = view("a")
    assert board.shown("Power per GPU") == approx({"highest": 600, "mean": 450, "lowest": 300})
    assert board.number("Tokens per joule") == approx(3 * 1000 / 900)
    assert board.shown("GPU utilisation beside MFU")["GPU utilisation"] == 0.75
    assert board.shown("GPU memory in use") == {"highest": 60 * GIB, "lowest": 20 * GIB}
    assert board.shown("Why clocks are held down") == {"thermal": 0.5, "hardware_slowdown": 0, "power_cap": 1}
    shown = board.shown("Clock and tensor utilisation")
    assert (shown["clock"], shown["tensor utilisation"]) == approx(
        ((1 + 0.5) / 2, (0.6 + 0.4 * 0.5) / 2), rel=1e-3
    )
    assert view("a", rank="2").number("Tokens per joule") == approx(1000 / 300)


def test_where_both_report_a_card_dcgm_is_taken_and_nvml_fills_its_gaps(view):
    board = view("both")
    assert (board.shown("Power per GPU")["mean"], board.shown("GPU memory in use")["highest"]) == (310, GIB)
    assert board.shown("GPU utilisation beside MFU")["GPU utilisation"] == 0.5


def test_time_and_cost_left(view):
    # The ranks' last scrapes are 15, 11 and 7 steps before the end, and a device's second costs $0.001.
    assert view("a").number("Time left") == approx(1015)
    assert view("a").number("Cost left") == approx((1015 + 1011 + 1007) / 1000)


def test_what_a_dead_run_left_on_a_gateway_is_not_shown(view):
    titles = ("Time left", "Cost left", "Power per GPU", "GPU memory in use", "Why clocks are held down")
    assert [view("crashed").shown(title) for title in titles] == [{}] * 5
