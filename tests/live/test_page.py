"""The live page, over HTTP and in Chromium."""

import http.client
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright
from pytest import approx

from mfu_meter import Meter
from mfu_meter.export.handler import Handler
from mfu_meter.live import pages
from mfu_meter.report.charts import charts_of
from mfu_meter.report.job import Job
from tests.support.jobs import Attempt
from tests.support.lin import LIN, Loop
from tests.support.programs import program
from tests.support.watched import Watched

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8", "User-Agent": "Mozilla/5.0"}
HOSTILE = '</title><img src=x onerror="document.title=1"><script>document.title=1</script>{{ 6 * 7 }}'


@pytest.fixture
def never_kept(monkeypatch):
    monkeypatch.setattr(pages, "_LONGEST_SECONDS", 0)


def ask(meter, path="/", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", meter.port, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_browser_gets_the_page_and_any_other_client_the_metrics():
    with Meter(port=0, run="early") as meter:  # before any step
        assert "<h1>early" in ask(meter, **BROWSER)[1] and "<h1>early" in ask(meter, "/?a=1", **BROWSER)[1]
        for path, headers in (("/", {}), ("/", {"Accept": "*/*"}), ("/metrics", BROWSER)):
            assert "\nmfu_meter_steps_total{" in ask(meter, path, **headers)[1]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (name, 200)
            for name in ("localhost:8080", "LOCALHOST", "127.0.0.1:1", "[::1]:19400", "job.localhost")
        ),
        *(
            (name, 403)
            for name in ("example.test", "localhost.example.test:80", "127.0.0.1.example.test", "[", "")
        ),
    ],
)
def test_on_loopback_a_browser_must_name_this_host(host, status):
    with Meter(port=0, run="secret") as meter:
        for path in ("/", "/metrics", "/ranks.json"):
            got, text = ask(meter, path, Host=host, **BROWSER)
            assert (got, "secret" in text) == (status, status == 200)
        assert ask(meter, "/metrics", Host=host)[0] == 200  # as for a Prometheus in a container


@pytest.mark.parametrize("path", ["/", "/ranks.json"])
@pytest.mark.parametrize(
    ("client", "host", "has_stack"),
    [
        ("127.0.0.1", "localhost", True),
        ("192.0.2.7", "localhost", False),
        ("127.0.0.1", "a.proxy.test", False),
    ],
)
def test_a_stack_goes_to_no_client_beyond_loopback(clock, path, client, host, has_stack):
    """The handler is told of the client and of a wider `host`, so that no socket leaves loopback."""
    run, answers = Watched(clock, port=0), []
    server = run.meter._core._exporters.server
    site = server._site._replace(is_on_loopback=False)
    request = f"GET {path} HTTP/1.1\r\nHost: {host}\r\nAccept: text/html\r\n\r\n".encode()
    run.fetch(
        60, lambda: answers.append(Handler(server._own, site, request, client).response.getvalue().decode())
    )
    (answer,) = answers
    assert "data_wait" in answer and ("It hangs" in answer or path != "/")
    assert ("watched.py" in answer) == (".py" in answer) == has_stack


def test_many_requests_cost_one_page(clock, monkeypatch):
    monkeypatch.setattr(pages, "_SHORTEST_SECONDS", 60)
    run = Attempt(clock, port=0).steps(4)
    first = ask(run.meter, **BROWSER)
    assert ask(run.steps(4).meter, **BROWSER) == first


def test_the_chart_has_each_phase_for_as_long_as_it_lasted(clock):
    first = Attempt(clock).steps(150)
    state = first.save(30)
    first.steps(1).crash(100)
    run = Attempt(clock, state)
    for _ in range(200):  # so that its blocks are joined
        run.loop.spend(run.meter, "data_wait", 0.5)
        run.steps(1)
    with run.meter.phase("eval"):
        clock.sleep(19)
        charts = charts_of(Job([run.meter._core.details()]), has_peak=True)
    seconds = dict.fromkeys(charts.legend, 0)
    for cell in charts.cells:
        seconds[cell.phase] += 600 * cell.width / 100 * cell.height / 100
    assert seconds == approx(
        {"step": 351, "checkpoint": 30, "restart": 100, "data_wait": 100, "eval": 19}, abs=1.5
    )


@pytest.fixture
def page():
    """It fails the test if it asks for anything but the page itself, or breaks the page's policy."""
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program("chromium"), args=flags) as browser,
    ):
        page, asked, complaints = browser.new_page(), set(), []
        page.on("request", lambda request: asked.add(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "Policy" in message.text and complaints.append(message.text))
        expect.set_options(timeout=60_000)
        yield page
        assert (len(asked), complaints) == (1, [])


@pytest.mark.slow
@pytest.mark.usefixtures("never_kept")
def test_in_chromium_it_follows_a_run_through_a_hang_to_its_end(clock, page):
    run = Watched(clock, port=0)
    page.goto(f"http://127.0.0.1:{run.meter.port}/")
    body, status = page.locator("body"), page.locator(".status")
    expect(body).to_contain_text("11 steps")
    expect(page.locator(".headline")).to_contain_text("10.0%MFU")
    assert (
        page.locator("path.line").first.bounding_box()["width"] > 500
        and page.locator("rect.step").count() > 5
    )
    run.step()
    expect(body).to_contain_text("12 steps")

    def look():
        expect(status).to_have_text("hung")
        expect(page.locator(".alarm")).to_contain_text("watched.py")
        expect(page.locator(".ranks")).to_contain_text("data_wait")

    run.fetch(60, look)
    run.step()
    expect(status).to_have_text("running")
    run.meter.close()
    expect(page.locator("#notice")).to_contain_text("The run has ended")
    expect(status).to_be_hidden()
    expect(body).to_contain_text("13 steps")


@pytest.mark.slow
@pytest.mark.usefixtures("never_kept")
@pytest.mark.parametrize("width", [360, 1280])
def test_in_chromium_users_text_stays_text_and_nothing_overflows(clock, page, width):
    meter, loop = Meter(port=0, run=HOSTILE, peak_flops=10 * LIN, price_per_hour=1e4), Loop(clock)
    loop.steps(meter, 10)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"http://127.0.0.1:{meter.port}/")
    loop.spend(meter, HOSTILE, 100)
    expect(page.locator(".waterfall")).to_contain_text(HOSTILE)  # which a refresh has brought
    expect(page.locator("h1")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0 and page.title().startswith(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
