"""The row for rollouts and inference, and the other panels on such runs.

A round takes 15 s, as a scrape does: a prefill of 2 s, ten decodes of 0.5 s, a reward model's 1 s, a wait of
3 s and a step of 4 s.
"""

import re

import pytest
from pytest import approx

from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL, TRAIN
from tests.export.scripted import Scripted, work
from tests.grafana.boards import GENERATION_ROW, View, expressions
from tests.grafana.recording import END, EPOCH, INTERVAL, Recording, offset
from tests.support.programs import ROOT, query

pytestmark = pytest.mark.slow

COST = "Cost per million generated tokens"
STEP = work(TRAIN, 4, mfu=0.4, mbu=0.1, tokens=1000)
PROMPT = work(PREFILL, 2, mfu=0.5, mbu=0.2, tokens=600)
TOKEN = work(DECODE, 0.5, mfu=0.01, mbu=0.8, tokens=8)
REWARD = work(FORWARD_ONLY, 1, mfu=0.3, mbu=0.15, tokens=700)
SLOW_TOKEN = work(DECODE, 0.75, mfu=0.004, mbu=0.4, tokens=8)
PEAKLESS_TOKEN = work(DECODE, 0.5, mfu=0.01, tokens=8, peak_flops=None)
ROUNDS = END / 15


def rounds(token):
    def one(rank):
        with rank.rollout():
            rank.call(PROMPT, *[token] * 10, generated=70)
            rank.call(REWARD)
            rank.sleep(8 - 10 * token[1])
        rank.train(STEP)

    return one


def inference(rank):
    rank.call(PROMPT, *[TOKEN] * 6, generated=50, tokens=600)


def long_rounds(rank):
    """Half an hour: 24 minutes of generation, and six of steps."""
    with rank.rollout():
        for _ in range(12):
            rank.call(PROMPT, *[TOKEN] * 236, generated=1500)
    rank.train(STEP, 90)


def remote(rank):
    """A minute of steps, and 14 of waiting for a server."""
    rank.train(STEP, 15)
    with rank.rollout():
        rank.sleep(14 * 60)


def held(rank):
    """Steps, and then a first rollout of half an hour that may be evaluation."""
    rank.train(STEP, 10)
    with rank.rollout(held=rank.now < 60):
        rank.call(PROMPT, *[TOKEN] * 3596)
    rank.release()


def hangs(rank):
    if rank.now < 1800:
        rounds(TOKEN)(rank)
    else:
        with rank.rollout():
            rank.sleep(END)


def uneven(wait, forward):
    def one(rank):
        with rank.rollout():
            rank.sleep(wait)
        rank.train(work(TRAIN, 15 - wait, mfu=0.4), forward=forward)

    return one


RUNS = {
    "uneven": [uneven(8, 1), uneven(8, 1), uneven(8, 1), uneven(5, 4), uneven(8, 4)],
    "rl": [rounds(TOKEN), rounds(SLOW_TOKEN)],
    "partly-peakless": [rounds(TOKEN), rounds(PEAKLESS_TOKEN)],
    "inference": [inference] * 3,
    "long": [long_rounds],
    "remote": [remote],
    "held": [held],
    "hangs": [hangs],
    "plain": [lambda rank: rank.train(STEP)] * 2,
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The run `rl` is both scraped and pushed. Only `long` has no price."""
    recording = Recording()
    for run, scripts in RUNS.items():
        for number, script in enumerate(scripts):
            when = {"interval": INTERVAL, "epoch": EPOCH, "offset": offset({"rank": number})}
            price = None if run == "long" else 2
            rank = Scripted(run, rank=number, ranks=len(scripts), price_per_hour=price, **when)
            targets = [{"job": "training", "instance": f"node:{number}"}, {"job": "mfu_meter"}]
            for scrape, samples in enumerate(rank.repeat(script, END).scrapes):
                for sample in samples:
                    for target in targets[: 2 if run == "rl" else 1]:
                        recording.put(sample.name, sample.labels | target, [scrape], sample.value)
    with recording.served(tmp_path_factory.mktemp("generation")) as url:
        yield url


def board(url, run, at=END, seconds=1800, **variables):
    return View(url, "run", EPOCH + at, seconds, run=run, **variables)


def test_time_by_kind(url):
    seconds = {"training": 4, "prefill": 2, "decode": (5 + 7.5) / 2, "other passes": 1, "waiting": 3.5 / 2}
    assert board(url, "rl").shown("Time by kind") == approx({kind: s / 15 for kind, s in seconds.items()})
    assert board(url, "rl", rank="1").shown("Time by kind")["waiting"] == approx(0.5 / 15)
    assert board(url, "inference").shown("Time by kind") == approx({"prefill": 2 / 5, "decode": 3 / 5})
    remotely = board(url, "remote", at=3000).shown("Time by kind")
    assert remotely == approx({"training": 1 / 15, "waiting": 14 / 15})


@pytest.mark.parametrize(
    ("title", "steady", "decode"),
    [
        ("MFU by kind", (0.4, 0.5, 0.3), (5 * 0.01 + 7.5 * 0.004) / 12.5),
        ("MBU by kind", (0.1, 0.2, 0.15), (5 * 0.8 + 7.5 * 0.4) / 12.5),
    ],
)
def test_each_kinds_line_is_right_at_every_point(url, title, steady, decode):
    expected = dict(zip(("training", "prefill", "other passes"), steady, strict=True), decode=decode)
    lines = {legend: list(line.values()) for legend, line in board(url, "rl").lines(title).items()}
    assert lines == {legend: approx([share] * (1800 // INTERVAL + 1)) for legend, share in expected.items()}


def test_a_rank_with_no_peak_does_not_lower_a_kinds_figures(url):
    view = board(url, "partly-peakless")
    assert (view.shown("MFU by kind")["decode"], view.shown("MBU by kind")["decode"]) == approx((0.01, 0.8))


def test_a_kind_has_a_line_only_while_it_runs(url):
    assert board(url, "long", at=3000).shown("MFU by kind")["decode"] == approx(0.01)
    assert "training" not in board(url, "long", at=3000).shown("MFU by kind")
    assert board(url, "long", at=3500).shown("MFU by kind")["training"] == approx(0.4)


@pytest.mark.parametrize(
    ("run", "caption", "prefill", "decode", "generated"),
    [
        ("rl", "last 5 min", 2 * 600 / 2, 8 / 0.5 + 8 / 0.75, 2 * 70 / 15),
        ("inference", "last 5 min", 3 * 600 / 2, 3 * 8 / 0.5, 3 * 50 / 5),
        ("long", "selected range", 600 / 2, 8 / 0.5, 12 * 1500 / 1800),
    ],
)
def test_speeds_add_up_over_ranks(url, run, caption, prefill, decode, generated):
    view = board(url, run)
    assert view.shown("Prefill tokens/s") == {caption: approx(prefill)}
    assert view.shown("Decode tokens/s") == {caption: approx(decode)}
    assert view.shown("Generated tokens/s") == {caption: approx(generated, rel=0.01)}


@pytest.mark.parametrize(("run", "ranks", "tokens"), [("rl", 2, ROUNDS * 70), ("inference", 3, END / 5 * 50)])
def test_tokens_and_their_cost_cover_the_whole_run(url, run, ranks, tokens):
    view = board(url, run)
    assert view.number("Tokens generated") == approx(ranks * tokens, rel=0.005)
    assert view.number(COST) == approx(2 / tokens * 1e6, rel=0.005)  # an hour at $2
    assert board(url, run, rank="1").number("Tokens generated") == approx(tokens, rel=0.005)


def test_with_no_price_or_no_generation_there_is_no_cost(url):
    assert board(url, "long").number("Tokens generated") == 2 * 12 * 1500
    assert board(url, "long").number(COST) is None
    for title in (COST, "Tokens generated", "Generated tokens/s", "Decode tokens/s"):
        assert board(url, "remote").number(title) is None


def test_the_row_is_empty_for_training_alone(url):
    view = board(url, "plain")
    assert view.number("MFU") == approx(0.4)
    assert [view.lines(panel["title"]) for panel in GENERATION_ROW["panels"]] == [{}] * 8


def test_the_documented_query(url):
    documented = re.search(r"^# MFU by kind.*\n(.*)", (ROOT / "docs/metrics.md").read_text(), re.M)[1]
    found = {
        labels["kind"]: mfu
        for labels, mfu in query(url, documented, at=EPOCH + END)
        if labels["run"] == "inference"
    }
    assert found == approx({"prefill": 0.5, "decode": 0.01})


@pytest.mark.parametrize(
    ("run", "caption", "mfu", "tokens_per_second"),
    [
        ("rl", "last 5 min", (4 * 0.4 + 2 * 0.5 + 0.3 + (5 * 0.01 + 7.5 * 0.004) / 2) / 15, 2 * 1000 / 15),
        ("inference", "last 5 min", (2 * 0.5 + 3 * 0.01) / 5, 3 * 600 / 5),
        ("long", "selected range", (360 * 0.4 + 24 * 0.5 + 1416 * 0.01) / 1800, 90 * 1000 / 1800),
        ("remote", "selected range", 0.4 / 15, 15 * 1000 / 900),
    ],
)
def test_the_glance_covers_whole_rounds(url, run, caption, mfu, tokens_per_second):
    view = board(url, run, at=3000)
    assert view.shown("MFU") == {caption: approx(mfu, rel=0.01)}
    # A rate misses the steps before a series' first scrape: here up to 4 of 90.
    assert view.shown("Tokens/s") == {caption: approx(tokens_per_second, rel=4 / 90)}


def test_rollouts_are_progress_and_no_part_of_a_steps_time(url):
    view = board(url, "rl")
    assert view.number("Goodput") == approx(1, abs=0.005)
    assert view.shown("Where wall time goes")["step"] == approx(1)
    assert view.shown("Step time")["mean"] == approx(4)
    assert [row["Delay"] for row in view.table("Ranks, straggler first")] == [0, 0]
    assert board(url, "inference").shown("Step time")["mean"] == approx(2 + 6 * 0.5)


def test_a_rank_that_waits_in_forward_for_longer_rollouts_delays_no_one(url):
    delays = {row["Rank"]: row["Delay"] for row in board(url, "uneven").table("Ranks, straggler first")}
    assert delays == approx({"0": 0, "1": 0, "2": 0, "3": 0, "4": 3 / 15}, abs=0.005)


@pytest.mark.parametrize(
    ("run", "since"), [("rl", 60), ("inference", 60), ("long", 60), ("held", 60), ("remote", 60)]
)
def test_a_healthy_run_never_shows_as_stalled(url, run, since):
    assert board(url, run, seconds=END - since).lines("Last step").keys() == {"running"}


def test_a_held_rollout_is_not_shown_as_a_hang(url):
    assert board(url, "held", at=1200).shown("Where wall time goes") == {"eval or rollout": 1}
    assert "eval or rollout" not in board(url, "held", seconds=1500).lines("Where wall time goes")


def test_a_hang_in_a_rollout_shows_as_stalled(url):
    assert min(board(url, "hangs", seconds=END).lines("Last step")["stalled"]) == approx(1800 + 300, abs=30)


@pytest.mark.parametrize("run", RUNS)
def test_every_value_is_a_number(url, run):
    view = View(url, "run", EPOCH + END, scrape_seconds=120, run=run)
    values = [v for each in expressions("run") for _, line in view.over_time(each) for v in line.values()]
    assert values and all(0 <= value < float("inf") for value in values)
