"""The alerts over six hours of reinforcement learning and inference, healthy and not."""

import json
import subprocess
from collections import defaultdict

import pytest

from mfu_meter.timing.phases import DATA_WAIT, OTHER
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL, TRAIN
from tests.export.scripted import Scripted, work
from tests.grafana.boards import RULES_FILE
from tests.grafana.recording import series_name
from tests.support.programs import program

MINUTE, HOUR = 60, 3600
END = 6 * HOUR
TROUBLE = 3 * HOUR  # the start of a round in each run below
STEP = work(TRAIN, 10, mfu=0.4)
PROMPT = work(PREFILL, 10, mfu=0.5)
TOKEN = work(DECODE, 10, mfu=0.01)


def slowed(action, times):
    return action[0], times * action[1]


def local(minutes, step=STEP, held=False):
    """Rounds that generate for five sixths of their time."""

    def one_round(rank):
        with rank.rollout(held=held and not rank.now):
            rank.call(PROMPT, *[TOKEN] * (5 * minutes - 1))
        rank.train(step, minutes)
        rank.save()
        rank.release()

    return one_round


def remote(*minutes, steps_first=False):
    """Waits for a server of each of these lengths, with five minutes of steps after each."""

    def rounds(rank):
        rank.train(STEP, steps_first and not rank.now)
        for wait in minutes:
            with rank.rollout():
                rank.sleep(wait * MINUTE)
            rank.spend(DATA_WAIT, 5)
            rank.train(STEP, 29)
            rank.spend(OTHER, 5)
            rank.save()

    return rounds


def quick(wait=5):
    def one_round(rank):
        with rank.rollout():
            rank.call(work(FORWARD_ONLY, 3, mfu=0.02))
            rank.sleep(wait)
        rank.train(work(TRAIN, 2, mfu=0.25))
        rank.save()

    return one_round


def inference(decodes, pause=0):
    def generation(rank):
        rank.call(PROMPT, *[TOKEN] * decodes)
        rank.sleep(pause)

    return generation


def then(before, after, at=TROUBLE):
    return lambda rank: (before if rank.now < at else after)(rank)


def hang_in_a_wait(rank):
    with rank.rollout():
        rank.sleep(END)


def hang_in_a_call(rank):
    with rank.rollout():
        rank.call(PROMPT, TOKEN, slowed(TOKEN, END))


def hang_in_inference(rank):
    rank.call(PROMPT, TOKEN, slowed(TOKEN, END))


def warm_up_then_hold(rank):
    rank.train(STEP, 30)
    with rank.rollout(held=True):
        rank.call(PROMPT, *[TOKEN] * 179)
    rank.train(STEP)
    rank.release()


def hang_while_held(rank):
    rank.train(STEP, 30)
    with rank.rollout(held=True):
        rank.call(PROMPT, *[TOKEN] * 5, slowed(TOKEN, END))


def without_saving(rank):
    with rank.rollout():
        rank.call(PROMPT, TOKEN)
    rank.train(STEP)


def mostly_eval(rank):
    quick()(rank)
    rank.spend("eval", 10)


def check(tmp_path, scripts, *checks):
    """Each check is a query, a second, and the alerts that it must give then. There is a script for each rank."""
    series = defaultdict(dict)
    for number, script in enumerate(scripts):
        rank = Scripted(rank=number, ranks=len(scripts), offset=0).repeat(script, END)
        for scrape, samples in enumerate(rank.scrapes):
            for sample in samples:
                series[series_name(sample.name, sample.labels.items())][scrape] = f"{sample.value:f}"
    case = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": " ".join(values.get(n, "_") for n in range(END // MINUTE))}
            for name, values in series.items()
            if "_bucket" not in name
        ],
        "promql_expr_test": [
            {
                "expr": f"group by (alertname) ({alerts})",
                "eval_time": f"{at}s",
                "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
            }
            for alerts, at, names in checks
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    command = [program("promtool"), "test", "rules", tmp_path / "case.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def none_until(second):
    return 'max_over_time(ALERTS{alertstate="firing"}[6h])', second, []


HEALTHY = {
    "rounds of seconds": [quick(5), quick(5)],
    "rounds of 12 minutes": [local(12)],
    "rounds of 45 minutes": [local(45), local(45)],
    "rounds of 80 minutes": [local(80)],
    "a held first rollout of 50 minutes": [local(60, held=True)],
    "a held rollout of 30 minutes after steps": [then(warm_up_then_hold, local(36), at=1)],
    "a server that takes 25 minutes": [remote(25, steps_first=True)] * 2,
    "a server that takes 10 to 40 minutes": [remote(10, 40, 15, 30, steps_first=True)],
    "a server from the first second": [remote(25)],
    "inference": [inference(2)],
    "inference of 30 minutes a batch": [inference(179)],
    "inference whose answers get longer": [then(inference(1), inference(20))],
    "inference on ranks of their own pace": [inference(3), inference(3), inference(3, pause=10)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_nothing_fires_on_a_healthy_run(tmp_path, name):
    check(tmp_path, HEALTHY[name], none_until(END - MINUTE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "last_progress", "allowed"),
    [
        pytest.param(then(quick(), hang_in_a_wait), TROUBLE, 5 * MINUTE, id="an environment"),
        pytest.param(then(local(45), hang_in_a_call), TROUBLE + 20, 5 * MINUTE, id="a long generation"),
        pytest.param(
            then(remote(10, steps_first=True), hang_in_a_wait), TROUBLE, 3 * 10 * MINUTE, id="a server"
        ),
        pytest.param(then(local(12), hang_in_a_call, at=1), 12 * MINUTE + 20, HOUR, id="the second rollout"),
        pytest.param(then(inference(2), hang_in_inference), TROUBLE + 20, 5 * MINUTE, id="inference"),
        pytest.param(hang_while_held, 6 * MINUTE, 5 * MINUTE, id="a held rollout"),
        pytest.param(hang_in_inference, 20, 5 * MINUTE, id="the first generation"),
    ],
)
def test_a_hang_fires_five_minutes_after_the_wait_that_is_allowed(tmp_path, script, last_progress, allowed):
    due, stalled = last_progress + allowed + 5 * MINUTE, 'ALERTS{alertstate="firing", severity="critical"}'
    check(tmp_path, [script], (stalled, due - MINUTE, []), (stalled, due + 3 * MINUTE, ["TrainingStalled"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "quiet_until", "alert", "by"),
    [
        pytest.param(
            then(quick(5), quick(15)),
            TROUBLE,
            "TrainingMFUFallen",
            TROUBLE + 30 * MINUTE,
            id="slow environment",
        ),
        pytest.param(
            then(local(45), local(45, slowed(STEP, 2))),
            TROUBLE,
            "TrainingMFUFallen",
            TROUBLE + 90 * MINUTE,
            id="slow updates",
        ),
        pytest.param(
            without_saving, 2 * HOUR, "TrainingCheckpointOverdue", 2 * HOUR + 10 * MINUTE, id="no saves"
        ),
        pytest.param(mostly_eval, HOUR, "TrainingGoodputLow", HOUR + 20 * MINUTE, id="half is eval"),
    ],
)
def test_other_trouble_still_fires(tmp_path, script, quiet_until, alert, by):
    check(tmp_path, [script], none_until(quiet_until), ('ALERTS{alertstate="firing"}', by, [alert]))
