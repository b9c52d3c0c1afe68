"""`mfu-meter top`, on real meters and their ports and folders."""

import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from mfu_meter.base.addresses import announced
from mfu_meter.cli import main, top
from mfu_meter.run_dir.folder import Folder
from tests.support.jobs import Attempt, record
from tests.support.programs import NOTHING, free_port, start_python
from tests.support.time import eventually
from tests.support.watched import Watched


@pytest.fixture
def only_own_meters(monkeypatch):
    """Other tests' meters are on this host too. Add a port to this list for `top` to see it."""
    ports = []
    monkeypatch.setattr(
        top, "announced", lambda: [each for each in announced() if int(each.split(":")[-1]) in ports]
    )
    return ports


@pytest.mark.parametrize(
    "form",
    ["{}", ":{}", "localhost:{}", "http://127.0.0.1:{}/", "HTTP://127.0.0.1:{}/metrics", ' "127.0.0.1:{}"\r'],
)
def test_an_address_as_people_type_it(cli, clock, monkeypatch, form):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy")
    run = Attempt(clock, port=0, run="llama", total_steps=100).steps(10)
    shown = cli("top", form.format(run.meter.port), "--once")
    assert (
        "mfu_meter: llama" in shown and "Now MFU 10.0%, 8 samples/s" in shown and "Left about 89.0 s" in shown
    )


def test_this_hosts_meters_are_found_on_any_port_and_their_ranks_merged(
    cli, clock, monkeypatch, only_own_meters
):
    only_own_meters.append(Attempt(clock, port=0, run="alone", run_dir=None).steps(3).meter.port)
    monkeypatch.setenv("WORLD_SIZE", "2")
    meters = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setattr("socket.gethostname", lambda rank=rank: f"node-{rank}")
        meters.append(Attempt(clock, port=0, run="pair", run_dir=None))
    for _ in range(3):
        with meters[0].meter.step(samples=8, flops=1), meters[1].meter.step(samples=8, flops=1):
            clock.sleep(1)
    only_own_meters += [each.meter.port for each in meters]
    shown = cli("top", "--once")
    assert (
        shown.count("mfu_meter: ") == 2
        and "0 node-0" in shown
        and "1 node-1" in shown
        and "16 samples/s" in shown
    )
    for each in meters:
        each.meter.close()
    assert "pair" not in cli("top", "--once")


def test_a_hang_shows_with_its_line(cli, clock):
    run, shown = Watched(clock, port=0), []
    run.fetch(60, lambda: shown.append(cli("top", str(run.meter.port), "--once")))
    assert all(
        text in shown[0] for text in ("hung after", "in a fetch for 60.0 s", "watched.py", "Now MFU 0.0%")
    )


def test_a_large_job_shows_its_silent_rank_among_few(cli, clock):
    whole, cut = (
        replace(Attempt(clock, run_dir=None, run="a").steps(n).meter._core.details(), launch="a")
        for n in (99, 9)
    )
    for rank in range(100):
        Folder(Path("run")).write_rank(replace(cut if rank == 77 else whole, rank=rank, world_size=100))
    shown = cli("top", "run", "--once")
    assert f"77 {cut.hostname} silent" in shown and "and 84 more ranks" in shown


def test_a_folder_of_runs_has_the_latest_and_keeps_their_names_as_text(cli, clock):
    for number in range(5):
        record(clock, f"runs/{number}", [1] * 3, run=f"[red]\x1b[2J{number}")
    shown = cli("top", "runs", "--once")
    assert [number for number in range(5) if f"[red]\\x1b[2J{number}" in shown] == [
        2,
        3,
        4,
    ] and "\x1b" not in shown


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ((), "no meter on this host"),
        (("nowhere",), "not a folder"),
        (("{}",), "does not answer"),
        ((":99999",), "range"),
    ],
)
def test_nothing_to_show_is_one_line_and_status_2(capsys, only_own_meters, source, says):
    assert main(["top", *(each.format(free_port()) for each in source), "--once"]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1) and says in err


@pytest.mark.slow
def test_it_follows_a_run_to_its_end_without_torch_until_ctrl_c(clock):
    run = Attempt(clock, port=0).steps(4)
    script = f"""
import signal, sys
from mfu_meter.cli import main, top
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job lacks
top._LOGGED_PERIOD_SECONDS = 0.1
sys.exit(main(["top", "{run.meter.port}"]) or "torch" in sys.modules)
"""
    with start_python("-c", script, imported=NOTHING, stderr=subprocess.STDOUT) as process:

        def read_until(text):
            assert any(text in line for line in process.stdout)

        try:
            read_until("5 steps")
            run.steps(2)
            read_until("7 steps")
            run.meter.close()
            read_until("The run has ended")
            read_until("7 steps")
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0


@pytest.mark.slow
def test_a_killed_meter_is_no_longer_listed():
    script = "import mfu_meter; print(mfu_meter.Meter(port=0).port, flush=True); input()"
    with start_python("-c", script, stdin=subprocess.PIPE) as process:
        address = f"127.0.0.1:{int(process.stdout.readline())}"
        assert address in announced()
        process.kill()
    eventually(lambda: address not in announced())
