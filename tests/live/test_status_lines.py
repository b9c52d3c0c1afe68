"""The line that a meter prints as it runs."""

import fcntl
import io
import os
import struct
import sys
import termios
import threading
import time
from contextlib import ExitStack, closing, redirect_stderr, suppress

import pyte
import pytest
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from mfu_meter import Meter
from mfu_meter.live import status_lines
from tests.support.lin import LIN, Loop
from tests.support.time import eventually

LOOK_SECONDS = 0.01


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    for name in ("_FIRST_LOOK_SECONDS", "_LOOK_SECONDS"):
        monkeypatch.setattr(status_lines, name, LOOK_SECONDS)


def opened(**options):
    return Meter(**{"summary": True, "peak_flops": 10 * LIN, **options})


def lines_after_a_while(stream):
    time.sleep(20 * LOOK_SECONDS)
    return stream.getvalue().splitlines()


def test_one_comes_after_the_first_steps_and_another_every_ten_minutes(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    meter, loop = opened(port=0, total_steps=1000), Loop(clock)
    loop.steps(meter, 3)
    assert lines_after_a_while(stream) == []
    loop.steps(meter, 1)
    live = f"Live: http://127.0.0.1:{meter.port}/"
    assert (
        eventually(stream.getvalue) == f"mfu_meter: step 4, MFU 10.0%, 8 samples/s, 16.6 min left. {live}\n"
    )
    loop.steps(meter, 299, 2)
    assert len(lines_after_a_while(stream)) == 1
    loop.steps(meter, 1, 2)
    eventually(lambda: stream.getvalue().count("\n") == 2)
    assert ", MFU 5.0%, 4 samples/s, goodput " in stream.getvalue()
    meter.close()
    clock.sleep(1000)
    assert len(lines_after_a_while(stream)) == 2


@pytest.mark.parametrize(("summary", "rank"), [(False, "0"), (True, "1")])
def test_only_rank_0_prints_and_only_with_a_summary(clock, monkeypatch, summary, rank):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    Loop(clock).steps(opened(summary=summary), 10)
    assert lines_after_a_while(stream) == []


def test_a_stream_that_blocks_holds_up_neither_training_nor_closing(clock, monkeypatch):
    is_writing, is_freed = threading.Event(), threading.Event()

    class Blocked(io.StringIO):
        def write(self, text):
            is_writing.set()
            is_freed.wait(60)

    monkeypatch.setattr(sys, "stderr", Blocked())
    with opened() as meter:
        (loop := Loop(clock)).steps(meter, 5)
        assert is_writing.wait(60)
        loop.steps(meter, 5)
    assert meter.snapshot().steps == 10 and not is_freed.is_set()
    is_freed.set()


class Terminal:
    """A real pseudo-terminal, and an emulator of what it would show."""

    def __init__(self):
        self._reader, writer = os.openpty()
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        os.set_blocking(self._reader, False)
        self.file, self._screen = open(writer, "w", encoding="utf-8"), pyte.Screen(100, 24)  # noqa: SIM115
        self._stream = pyte.ByteStream(self._screen)

    def rows(self):
        with suppress(BlockingIOError):
            while data := os.read(self._reader, 65536):
                self._stream.feed(data)
        return [row.rstrip() for row in self._screen.display if row.strip()]

    def close(self):
        self.file.close()
        os.close(self._reader)


@pytest.mark.parametrize("bar", ["tqdm", "rich", "dots"])
def test_it_does_not_break_a_progress_bar(clock, monkeypatch, bar):
    monkeypatch.setenv("TERM", "xterm")
    with ExitStack() as cleanup:
        terminal = cleanup.enter_context(closing(Terminal()))
        cleanup.enter_context(redirect_stderr(terminal.file))
        if bar == "tqdm":
            for name in ("epochs", "batches"):
                cleanup.enter_context(tqdm(desc=name, total=9, bar_format="{desc} of {total}", leave=False))
        elif bar == "rich":
            progress = cleanup.enter_context(
                Progress("{task.description}", console=Console(file=terminal.file))
            )
            progress.add_task("batches of 9")
            progress.refresh()
        else:
            print("batches ....", end="", file=sys.stderr, flush=True)
        Loop(clock).steps(opened(), 4)
        line = "mfu_meter: step 4, MFU 10.0%, 8 samples/s."
        expected = {
            "tqdm": [line, "epochs of 9", "batches of 9"],
            "rich": [line, "batches of 9"],
            "dots": ["batches ....", line],
        }
        with suppress(AssertionError):
            eventually(lambda: terminal.rows() == expected[bar], 10)
        assert terminal.rows() == expected[bar]
