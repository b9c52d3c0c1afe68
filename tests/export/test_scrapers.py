"""When scrapers are expected, on times that are written out."""

import math
import random

import pytest

from mfu_meter.export.scrapers import GRACE_SECONDS, Scrapers, Sender

WAIT = 20
ALIKE = Sender("127.0.0.1", "Prometheus/2.42.0", 10)
HASTY = ALIKE._replace(timeout_seconds=1)


def leaves_at(scrapes, ended_at):
    """When the server stops, if it is sent `scrapes`, which are pairs of time and sender."""
    scrapers, now = Scrapers(), ended_at
    for at, sender in sorted(scrapes):
        if at > ended_at and at >= scrapers.awaited_until(ended_at, ended_at + WAIT):
            break
        scrapers.note(sender, at)
        now = max(at, ended_at)
    return max(now, scrapers.awaited_until(ended_at, ended_at + WAIT))


def every(seconds, first, until=400, sender=ALIKE):
    return [(first + seconds * n, sender) for n in range(math.ceil((until - first) / seconds))]


@pytest.mark.parametrize(
    ("scrapes", "expected"),
    [
        pytest.param([], 301, id="never scraped"),
        pytest.param(every(15, 0), 315, id="one"),
        pytest.param(every(15, 0) + every(15, 3), 315, id="two replicas"),
        pytest.param(every(15, 0) + every(15, 0.001), 315.001, id="at the same moment"),
        pytest.param(every(15, 0) + every(15, 7.5), 315, id="taking even turns"),
        pytest.param(
            every(15, 0, sender=HASTY) + every(15, 7.55, sender=HASTY), 315, id="nearly, with a short timeout"
        ),
        pytest.param(every(15, 0) + every(15, 5) + every(15, 9), 315, id="three"),
        pytest.param(every(15, 0) + every(60, 10), 315, id="beside a slow one that comes first"),
        pytest.param(every(30, 0), 301, id="slow, and not due"),
        pytest.param(every(30, 15), 315, id="slow, and due"),
        pytest.param(every(30, 0) + every(30, 4), 304, id="one slow replica is due"),
        pytest.param(every(15, 295), 310, id="seen once"),
        pytest.param(every(1, 290, until=291, sender=HASTY), 290 + WAIT, id="seen once, and gone"),
        pytest.param(every(60, 295), 295 + WAIT, id="seen once, and slow"),
        pytest.param(every(15, 0, until=301), 315 + GRACE_SECONDS, id="it has just died"),
        pytest.param(every(15, 0, until=200), 301, id="it died long ago"),
        pytest.param(every(15, 5, until=280) + every(15, 305), 305, id="it missed a scrape"),
    ],
)
def test_a_run_that_ends_at_301_is_served_until_the_last_that_is_due(scrapes, expected):
    assert leaves_at(scrapes, 301) == pytest.approx(expected)


def test_whatever_the_mix_each_quick_scraper_sees_the_end_and_the_wait_is_bounded():
    for seed in range(200):
        chance = random.Random(seed)
        ended_at, scrapes, firsts_after = chance.uniform(40, 300), [], []
        for _ in range(chance.randint(1, 4)):
            interval = chance.choice([1, 5, 10, 15, 15, 15, 18, 30, 60])
            sender = ALIKE._replace(timeout_seconds=min(interval, 10))
            times = every(interval, chance.uniform(0, interval))
            times = [at + chance.choice([0, 0.01, 0.02, 0.5]) for at, _ in times]
            scrapes += [(at, sender) for at in times]
            if interval <= 0.9 * WAIT:
                firsts_after.append(min(at for at in times if at > ended_at))
        assert max(firsts_after, default=0) <= leaves_at(scrapes, ended_at) <= ended_at + WAIT, seed


def test_what_is_remembered_is_bounded():
    scrapers = Scrapers()
    for at in range(1000):
        scrapers.note(ALIKE._replace(user_agent=str(at)), at)
        scrapers.note(ALIKE, at)
    assert (len(scrapers._times), len(scrapers._times[ALIKE])) == (16, 64)
