"""`top`: show running jobs in the terminal, from a run's folder, a meter's address, or this host's meters."""

import argparse
import http.client
import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stderr, suppress
from urllib.parse import urlsplit

from rich.console import Console
from rich.live import Live

from mfu_meter.base.addresses import RANKS_PATH, announced
from mfu_meter.base.quantities import format_percent
from mfu_meter.base.text import printable
from mfu_meter.base.typed_text import unquoted
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.cli.arguments import BadInput, read_job
from mfu_meter.cli.run_folders import runs_under
from mfu_meter.cli.tables import table_lines
from mfu_meter.goodput.status import HUNG, RUNNING
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.ranks import HEADS, rank_rows
from mfu_meter.report.text import encodable, hang_lines, headline_lines, styled, wrapped
from mfu_meter.run_dir.rank_files import stopped_early
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import decode_ranks

_PERIOD_SECONDS, _LOGGED_PERIOD_SECONDS, _TIMEOUT_SECONDS = 2, 30, 3
_TIMES_ITS_COST = 4  # the wait after a slow read, as of a large job's folder
_LARGEST_ANSWER_BYTES = 2**26
_MOST_ENDED_RUNS = 3
_ADDRESS = re.compile(r"https?://.+|(\[[^]]*\]|[\w.-]*):\d+(/.*)?|\d+", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="FOLDER or URL",
        help="a run_dir, a folder of runs, or an address such as node7:19400 (default: this host's meters)",
    )
    parser.add_argument("--once", action="store_true", help="print it once, and exit")


def main(arguments: argparse.Namespace) -> int:
    source, console = arguments.source and unquoted(arguments.source), Console()
    began = time.monotonic()
    try:
        screen = _screen(_jobs(source))
    except BadInput as error:
        if arguments.once or source is not None:
            raise
        screen = str(error)  # a job may be about to start
    if arguments.once:
        console.print(styled(encodable(screen, console)), soft_wrap=True)
        return 0
    screens = _screens(
        source,
        screen,
        time.monotonic() - began,
        _PERIOD_SECONDS if console.is_terminal else _LOGGED_PERIOD_SECONDS,
    )
    with suppress(KeyboardInterrupt):
        if console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for screen in screens:
                    live.update(styled(encodable(screen, console)), refresh=True)
        else:
            for screen in screens:
                print(time.strftime("%X"), encodable(screen, console), "", sep="\n", flush=True)
    return 0


def _screens(source: str | None, last: str, cost_seconds: float, period_seconds: float) -> Iterator[str]:
    """Without end. When the source stops answering, the last figures stay."""
    yield last
    answered_at = time.strftime("%X")
    while True:
        time.sleep(max(period_seconds, _TIMES_ITS_COST * cost_seconds))
        began = time.monotonic()
        try:
            with redirect_stderr(io.StringIO()):  # the table shows the ranks that are left out
                screen = last = _screen(_jobs(source))
            answered_at = time.strftime("%X")
        except BadInput as error:
            screen = printable(str(error))
            if screen != last:
                screen = f"The run has ended, or cannot be reached. Its last figures, from {answered_at}:\n\n{last}"
        cost_seconds = time.monotonic() - began
        yield screen


def _jobs(source: str | None) -> list[Job]:
    if source is None:
        return _of_this_host()
    if _ADDRESS.fullmatch(source) and not os.path.exists(source):
        return _merged([_ask(source)])
    jobs = [each.job for each in runs_under(source, even_of_a_run=False)] or [read_job(source)]
    jobs.sort(key=lambda job: -job.first.taken_at)
    alive = [job for job in jobs if job.status in (RUNNING, HUNG)]
    return alive + [job for job in jobs if job not in alive][:_MOST_ENDED_RUNS]


def _of_this_host() -> list[Job]:
    def ask(address: str) -> list[Details]:
        with suppress(BadInput):  # it has just closed, or is frozen
            return _ask(address)
        return []

    try:
        addresses = announced()
    except OSError:
        raise BadInput("this system does not list its meters; give a run's folder or an address") from None
    with ThreadPoolExecutor(16) as pool:
        jobs = _merged(list(pool.map(ask, addresses)))
    if not jobs:
        frozen = f" answers ({', '.join(addresses)} did not)" if addresses else " is serving"
        raise BadInput(f"no meter on this host{frozen}; give a run's folder or an address")
    return jobs


def _ask(address: str) -> list[Details]:
    """Directly, since a proxy does not reach a training node."""
    try:
        url = urlsplit(address if "://" in address else f"http://{':' * address.isdecimal()}{address}")
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(url.hostname or "127.0.0.1", url.port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", url.path.removesuffix("/metrics").rstrip("/") + RANKS_PATH)
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise BadInput(f"{address} answers {response.status} {response.reason}")
            return decode_ranks(response.read(_LARGEST_ANSWER_BYTES))
    except Unreadable:
        raise BadInput(f"{address} is no meter of this version; give the run's folder instead") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadInput(f"{address} does not answer: {getattr(error, 'strerror', None) or error}") from None


def _merged(answers: Sequence[Sequence[Details]]) -> list[Job]:
    """Rank 0 also gives the other ranks' files, which are older than their own answers."""
    launches: dict[tuple[str, str], dict[int, Details]] = {}
    for rank in sorted((rank for answer in answers for rank in answer), key=lambda rank: rank.taken_at):
        launches.setdefault((rank.run, rank.launch), {})[rank.rank] = rank
    jobs = []
    for _, by_rank in sorted(launches.items()):
        ranks = [by_rank[number] for number in sorted(by_rank)]
        early = stopped_early(ranks)
        stale = [rank for rank in ranks if rank.rank in early and not rank.closed]
        jobs.append(Job([rank for rank in ranks if rank not in stale], stale=stale, is_from_rank=True))
    return jobs


def _screen(jobs: Sequence[Job]) -> str:
    return "\n\n".join("\n".join(line.rstrip() for line in _lines(job)) for job in jobs)


def _lines(job: Job) -> Iterator[str]:
    yield from wrapped("mfu_meter: ", job.first.run)
    yield from wrapped("", sentences.overview(job))
    yield from headline_lines(job)
    if job.status in (RUNNING, HUNG):
        now = [f"MFU {format_percent(job.recent_mfu)}", *sentences.recent_rates(job)]
        yield from wrapped("Now     ", ", ".join(now))
    else:
        yield from wrapped("Speed   ", sentences.throughput(job))
    if left := dict(sentences.facts(job)).get("Left"):
        yield from wrapped("Left    ", left)
    yield from hang_lines(job)[:-1]
    if job.steps is not None:
        yield ""
        yield from table_lines([HEADS, *(rows := rank_rows(job))], text_columns=3)
        if more := len(job.ranks) + len(job.stale) - len(rows):
            yield f"and {more:,} more ranks"
    for finding in findings_of(job)[:1]:
        yield ""
        yield from wrapped("1. ", f"{finding.title}{sentences.short_gain(finding)}")
        yield from wrapped("   Next: ", finding.action)
