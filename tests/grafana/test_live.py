"""The dashboards, the rules and the reference against a real meter that a real Prometheus scrapes."""

import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mfu_meter import Meter
from tests.export.generating import Policy
from tests.grafana.boards import BOARDS, GENERATION_ROW, RULES, View, expressions, panels, series_named_in
from tests.support.lin import LIN, Loop, rows
from tests.support.programs import ROOT, get, program, prometheus, query, serving
from tests.support.time import eventually

RUN = "lr=3e-4+warm (é)"  # a name that is not its own regular expression
GPU_ONLY = ["Power per GPU", "Tokens per joule", "GPU memory in use", "Why clocks are held down"]
# These need a card. test_gpus_and_time_left.py has them from a stand-in.
GPU_SERIES = {
    "gpu_energy_joules_total": ("counter", set()),
    "gpu_utilization_ratio": ("gauge", set()),
    "gpu_clock_ratio": ("gauge", set()),
    "gpu_tensor_utilization_ratio": ("gauge", set()),
    "gpu_memory_used_bytes": ("gauge", set()),
    "gpu_throttled": ("gauge", {"reason"}),
}
# None comes about here: nothing is held around `rollout()`, and pipelines and hangs have tests of their own.
UNSEEN_GAUGES = ("held_seconds", "pipeline_bubble_ratio", "collectives_started", "waits_for_ranks")
CLOSING_SERIES = {"end_timestamp_seconds": ("gauge", {"status"})}
BUBBLE = ["Pipeline bubble"]


def train(meter, loop, steps):
    """Steps of 20 ms on the fake clock, and a checkpoint."""
    for _ in range(steps):
        batch = rows()
        with meter.step(batch, tokens=8):
            loss = loop.model(batch).sum()
            loss.register_hook(lambda _: loop.clock.sleep(0.02))
            loss.backward()
            loop.optimizer.step()
    loop.spend(meter, "checkpoint", 0.1)


def opened(clock, **options):
    clock.epoch = time.time() - clock.now
    loop = Loop(clock)
    return Meter(loop.model, run=RUN, peak_flops=2e7, price_per_hour=1, total_steps=10**9, **options), loop


def with_every_series(clock):
    """A meter, and a function that runs a round of rollout, step and checkpoint."""
    clock.epoch = time.time() - clock.now
    policy = Policy(clock.sleep)
    meter = Meter(policy.model, run="rl", peak_flops=2e7, price_per_hour=1, total_steps=10**9, port=0)

    def one_round():
        policy.round(meter)
        Loop(clock).spend(meter, "checkpoint", 0.1)

    return meter, one_round


def test_the_reference_lists_each_series_with_its_kind_and_labels(clock):
    meter, one_round = with_every_series(clock)
    for _ in range(20):
        one_round()
    exported = {}
    for family in text_string_to_metric_families(get(f"http://127.0.0.1:{meter.port}/metrics")):
        name = family.name.removeprefix("mfu_meter_") + ("_total" if family.type == "counter" else "")
        exported[name] = (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"run", "rank"},
        )
    table = re.findall(
        r"^\| `(\w+)(?:{(.*?)})?` \| (counter|gauge|histogram) \|",
        (ROOT / "docs/metrics.md").read_text(),
        re.M,
    )
    listed = {name: (kind, set(re.findall(r"\w+", labels))) for name, labels, kind in table}
    assert listed == exported | GPU_SERIES | CLOSING_SERIES | dict.fromkeys(UNSEEN_GAUGES, ("gauge", set()))


def empty_panels(views):
    return [
        panel["title"]
        for board, view in views.items()
        for panel in panels(board)
        if not any(view.instant(target["expr"]) for target in panel["targets"])
    ]


@pytest.mark.slow
def test_on_a_live_scrape_each_named_series_exists_and_each_panel_has_data(clock, tmp_path):
    meter, one_round = with_every_series(clock)
    with prometheus(tmp_path, {"static_configs": [{"targets": [f"127.0.0.1:{meter.port}"]}]}) as url:
        eventually(lambda: one_round() or query(url, "changes(mfu_meter_split_steps_total[1m]) > 4"))
        texts = [*expressions("run"), *expressions("fleet"), *(rule["expr"] for rule in RULES)]
        texts += [each["query"] for board in BOARDS.values() for each in board["templating"]["list"]]
        scraped = {labels["__name__"] for labels, _ in query(url, '{job="training"}')}
        unseen = {
            f"mfu_meter_{name}" for name in (*UNSEEN_GAUGES, *GPU_SERIES, *CLOSING_SERIES, "discovery_only")
        }
        assert "mfu_meter_timed_flops_total" in series_named_in(texts) - unseen <= scraped
        views = {board: View(url, board, time.time(), 60, 1, run="rl") for board in BOARDS}
        assert empty_panels(views) == GPU_ONLY + BUBBLE
        meter.__exit__(RuntimeError, RuntimeError(), None)  # a clean close would wait for a scrape


@pytest.mark.slow
def test_on_a_live_scrape_of_training_alone_the_row_for_generation_is_empty_too(clock, tmp_path):
    meter, loop = opened(clock, port=0)
    with prometheus(tmp_path, {"static_configs": [{"targets": [f"127.0.0.1:{meter.port}"]}]}) as url:
        eventually(
            lambda: train(meter, loop, 5) or query(url, "changes(mfu_meter_split_steps_total[1m]) > 4")
        )
        views = {"run": {"run": RUN}, "fleet": {}}
        views = {board: View(url, board, time.time(), 60, 1, **chosen) for board, chosen in views.items()}
        assert (
            empty_panels(views) == [panel["title"] for panel in GENERATION_ROW["panels"]] + GPU_ONLY + BUBBLE
        )
        assert views["run"].number("MFU") == pytest.approx(LIN / 0.02 / 2e7)
        assert views["run"].number("Tokens/s") == pytest.approx(8 / 0.02, rel=0.05)
        meter.__exit__(RuntimeError, RuntimeError(), None)  # a clean close would wait for a scrape


@pytest.mark.slow
def test_a_run_that_finished_on_a_real_gateway(clock, tmp_path):
    gateway_program = program("prometheus-pushgateway", "pushgateway")
    with serving(gateway_program, "--persistence.file=") as gateway:
        meter, loop = opened(clock, push_url=gateway)
        train(meter, loop, 51)
        meter.close(failed=False)
        job = {"honor_labels": True, "static_configs": [{"targets": [gateway.removeprefix("http://")]}]}
        with prometheus(tmp_path, job) as url:
            eventually(lambda: query(url, "mfu_meter_finished == 1"))
            board = View(url, "run", time.time(), 60, 1, run=RUN, job="mfu_meter")
            assert list(board.shown("Last step")) == ["finished"]
            assert board.shown("Ledger") == pytest.approx(
                {"step": 50 * 0.02, "checkpoint": 0.1, "startup": 0.02}
            )
            assert board.number("Goodput") == pytest.approx(50 * 0.02 / (51 * 0.02 + 0.1))
