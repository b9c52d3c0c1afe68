"""Real gloo processes that hang, and what `mfu-meter report` says of them meanwhile."""

import json
import os
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from mfu_meter.cli import main
from mfu_meter.cli.arguments import BadInput, read_job
from tests.grafana.boards import RULES_FILE, View
from tests.support.programs import free_port, prometheus, query, start_python
from tests.support.time import eventually

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("job.py")
HANG_SECONDS = 3


@contextmanager
def launched(ranks, *arguments, **variables):
    shared = {
        "WORLD_SIZE": ranks,
        "MEETING": Path(os.urandom(4).hex()).absolute(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    shared |= {"MFU_METER_HANG_SECONDS": HANG_SECONDS, "TORCH_FR_BUFFER_SIZE": 2000, **variables}
    with ExitStack() as cleanup:
        processes = []
        for rank in range(ranks):
            log = cleanup.enter_context(open(f"log-{rank}", "w"))
            environment = {
                name: str(text) for name, text in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()
            }
            processes.append(start_python(SCRIPT, *arguments, env=environment, stdout=log, stderr=log))
            cleanup.enter_context(processes[-1])
            cleanup.callback(processes[-1].send_signal, signal.SIGKILL)
        yield processes


def line_of(marker):
    (number,) = (
        n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith(f"# {marker}")
    )
    return f"{SCRIPT}:{number} in "


def hung(ranks):
    """The job, once it has that status and all ranks are accounted for. Each verdict on the way is kept."""
    named = set()

    def look():
        with suppress(BadInput):
            job = read_job("run")
            named.update(job.hang.ranks if job.hang else ())
            groups = job.hang.groups if job.hang and job.status == "hung" else ()
            return sum(len(each.ranks) for each in groups if each.phase != "unknown") == ranks and job

    return eventually(look, 120), named


@pytest.mark.parametrize(
    ("ranks", "scheme", "fault", "culprit", "missed", "phase"),
    [
        (2, "ddp", "loader", 1, "all-reduce", "data_wait"),
        (3, "ddp", "save", 0, "all-reduce", "checkpoint"),
        (2, "fsdp", "loader", 0, "all-gather", "data_wait"),
        (4, "subgroups", "loader", 3, "barrier", "data_wait"),
        (3, "pipeline", "loader", 1, None, "data_wait"),
    ],
)
def test_the_rank_that_is_stuck_is_named_with_its_line(ranks, scheme, fault, culprit, missed, phase):
    with launched(ranks, scheme, fault, culprit):
        job, named = hung(ranks)
    first, *waiting = job.hang.groups
    assert (named, job.hang.ongoing, first.ranks, first.phase) == ({culprit}, True, (culprit,), phase)
    assert first.own_line.startswith(line_of(fault)) and first.own_line in first.stack
    assert job.hang.reason.startswith(f"Rank {culprit} has {f'not joined {missed} ' if missed else 'been'}")
    assert all(each.stack and each.stack != first.stack for each in waiting)


def test_a_rank_that_skips_a_collective_is_named_though_it_waits_too():
    with launched(4, "subgroups", "skip", 1):
        job, named = hung(4)
    assert (named, job.hang.ranks) == ({1}, (1,))
    assert job.hang.reason.startswith("Rank 1 has not joined all-reduce 6, and has been in a step")


@pytest.mark.parametrize("fault", ["stopped", "killed", "gil"])
def test_a_rank_that_cannot_speak_is_named_by_its_silence(fault):
    with launched(3, "ddp", fault, 1):
        job, named = hung(3)
    assert (named, job.hang.groups[0].phase) == ({1}, "silent")
    assert job.hang.reason.startswith("Rank 1 has given no sign of life")


def test_where_all_are_stuck_alike_nobody_is_named():
    with launched(2, "ddp", "everyone", 0):
        job, named = hung(2)
    (group,) = job.hang.groups
    assert (named, group.ranks, "names no rank" in job.hang.reason) == (set(), (0, 1), True)
    assert group.own_line.startswith(line_of("everyone"))


def test_ranks_that_wait_for_one_that_evaluates_do_not_hang():
    with launched(2, "ddp", "evaluates", 0) as processes:
        assert [each.wait(120) for each in processes] == [0, 0]
    assert read_job("run").hang is None and "hang" not in Path("log-1").read_text()


def test_a_hang_that_ends_is_a_stall_that_each_log_tells_of_once(capsys):
    with launched(2, "ddp", "recovers", 1) as processes:
        assert [each.wait(120) for each in processes] == [0, 0]
    main(["report", "run", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["status"], report["hang"]["ongoing"], report["hang"]["ranks"]) == ("finished", False, [1])
    assert [rank["seconds"]["stall"] for rank in report["ranks"]] == pytest.approx([6, 6], abs=1)
    assert [Path(f"log-{rank}").read_text().count("seems to hang") for rank in range(2)] == [1, 1]
    assert line_of("recovers") in Path("log-1").read_text()


@pytest.mark.parametrize("fault", ["save", "first save"])
def test_the_evidence_outlives_a_timeout_and_two_restarts(capsys, fault):
    """A first save has a longer limit, within which the collective times out."""
    with launched(2, "ddp", fault, 0, PATIENCE=3 * HANG_SECONDS) as (_, waiting):
        assert waiting.wait(120) == 1
    for _ in range(2):
        with launched(2, "ddp", "none", 0, MFU_METER_TOTAL_STEPS=10**6) as processes:
            assert [each.wait(120) for each in processes] == [0, 0]
    job = read_job("run")
    assert (job.totals.restarts, job.hang.ongoing, job.hang.ranks) == (2, False, (0,))
    main(["report", "run"])
    text = capsys.readouterr().out
    assert "Rank 0 had not joined all-reduce" in text and line_of("save")[-20:] in text


@pytest.mark.parametrize(
    ("scheme", "fault", "rank", "phase"),
    [
        ("pipeline", "loader", "1", "data_wait"),
        ("ddp", "stopped", "1", "silent"),
        ("ddp", "everyone", None, None),
    ],
)
def test_prometheus_alone_names_the_rank_and_its_phase(tmp_path, scheme, fault, rank, phase):
    """The rules are the shipped ones, but evaluated more often, and quicker to fire."""
    rules, port = yaml.safe_load(RULES_FILE.read_text().replace("info > 45", "info > 6")), free_port()
    for group in rules["groups"]:
        group["interval"] = "500ms"
    Path("rules.yml").write_text(json.dumps(rules))
    targets = {"static_configs": [{"targets": [f"127.0.0.1:{port + each}" for each in range(3)]}]}
    with prometheus(tmp_path, targets, "500ms", rule_files=["rules.yml"]) as url:
        eventually(lambda: query(url, "up"))
        with launched(3, scheme, fault, 1, MFU_METER_PORT=port, MFU_METER_RUN="job", PAUSE=0.4):
            firing = 'ALERTS{alertname="TrainingHung", alertstate="firing"}'
            ((labels, _),) = eventually(lambda: query(url, firing), 120)
            assert (labels.get("rank"), labels.get("phase")) == (rank, phase)
            rows = View(url, "run", time.time(), 60, 1, run="job").table("Where each rank is now")
    shown = {row["Rank"]: (row["Phase"], row["Waits for others"]) for row in rows}
    assert (
        shown
        == {
            "loader": {"0": ("step", 1), "1": ("data_wait", 0), "2": ("step", 1)},
            "stopped": {"0": ("step", 1), "2": ("step", 1)},
            "everyone": dict.fromkeys("012", ("other", 0)),
        }[fault]
    )
    assert all(row["No progress for"] > HANG_SECONDS for row in rows)
