"""Runs real meters on a fake clock, and keeps what Prometheus would have scraped from them."""

import json
import subprocess
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch
from prometheus_client import CollectorRegistry

from mfu_meter import Meter
from mfu_meter.timing import clocks
from tests.support import lin
from tests.support.programs import program, prometheus
from tests.support.time import FakeTime

EPOCH = 1_750_003_200  # the start of one of Prometheus's two-hour blocks
END = 3600
INTERVAL = 15
SCRAPES = END // INTERVAL


class Recording:
    """`series` is by name and labels, then by the number of the scrape."""

    def __init__(self):
        self.series = defaultdict(dict)

    def put(self, name, labels, scrapes, value):
        self.series[name, tuple(sorted(labels.items()))].update(dict.fromkeys(scrapes, value))

    @contextmanager
    def process(
        self, *, rank=0, ranks=1, attempt=0, start=0, ways=("scraped",), gpu="", model=None, **options
    ):
        """One rank's life. What it has pushed stays on the gateway until another process replaces it."""
        targets = {
            "scraped": {"job": "training", "instance": f"node-{attempt}:{19400 + rank}"},
            "pushed": {"job": "mfu_meter"},
        }
        process = Process(self, rank, start, [targets[way] for way in ways], gpu)
        if "pushed" in ways:
            self._forget({**targets["pushed"], "run": options["run"], "rank": str(rank)}, start)
        environment = {"RANK": rank, "WORLD_SIZE": ranks, "TORCHELASTIC_RESTART_COUNT": attempt}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            patch.delenv("USER", raising=False)
            patch.setattr(clocks, "system_time", process.clock.as_time)
            patch.setattr("socket.gethostname", lambda: f"node-{attempt}")
            options = {"precision": "bf16", "peak_flops": 1e15, "strict": True, **options}
            process.meter = Meter(
                model or process.model, registry=process.registry, port=None, summary=False, **options
            )
            try:
                yield process
            finally:
                process.crash()

    @contextmanager
    def served(self, folder):
        """The URL of a Prometheus that holds all of it."""
        with (folder / "history.txt").open("w") as file:
            for (name, labels), values in self.series.items():
                head, first = series_name(name, labels), EPOCH + offset(labels)
                file.writelines(f"{head} {values[n]} {first + n * INTERVAL}\n" for n in sorted(values))
            file.write("# EOF\n")
        command = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "history.txt", "data"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with prometheus(folder) as url:
            yield url

    def _forget(self, group, since):
        for (_, labels), values in self.series.items():
            if group.items() <= set(labels):
                for scrape in range(since // INTERVAL, SCRAPES):
                    values.pop(scrape, None)


def series_name(name, labels):
    return f"{name}{{{','.join(f'{key}={json.dumps(text)}' for key, text in labels if text)}}}"


def offset(labels):
    """Prometheus spreads its targets over the interval."""
    return 0.125 + int(dict(labels).get("rank", 0)) * 4 % INTERVAL


class Process:
    def __init__(self, recording, rank, start, targets, gpu):
        self.clock = FakeTime()
        self.clock.now, self.clock.epoch = float(start), EPOCH
        self.registry = CollectorRegistry()
        self.model = lin.layer()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.optimizer.register_step_pre_hook(lambda *_: self.sleep(self._update_seconds))
        self.meter = None
        self._recording, self._targets, self._gpu = recording, targets, gpu
        self._update_seconds = 0
        self._offset = offset({"rank": rank})
        self._next = start // INTERVAL
        self._has_ended = False

    def sleep(self, seconds):
        until = self.clock.now + seconds
        while self._next < SCRAPES and (due := self._offset + self._next * INTERVAL) <= until:
            self.clock.now = due
            self.meter._core.measurement.hangs.look()
            self._scrape(self._targets, [self._next])
            self._next += 1
        self.clock.now = until

    def train(self, until, *, wait=0, forward=1, backward=3, update=1, **amounts):
        """Whole steps, each after a wait for its batch, until that second of the history."""
        self._update_seconds = update
        while self.clock.now < until:
            self.spend("data_wait", wait)
            with self.meter.step(**amounts):
                loss = self.model(lin.rows()).sum()
                self.sleep(forward)
                loss.register_hook(lambda _: self.sleep(backward))
                loss.backward()
                self.optimizer.step()

    def spend(self, phase, seconds):
        with self.meter.phase(phase):
            self.sleep(seconds)

    def finish(self):
        self.meter.close()
        self._scrape(self._targets, [self._next])  # the meter waits for this one
        self._end()

    def crash(self):
        if not self._has_ended:
            self.meter.__exit__(RuntimeError, RuntimeError(), None)
            self._end()

    def _end(self):
        self._has_ended = True
        pushed = [target for target in self._targets if "instance" not in target]
        self._scrape(pushed, range(self._next, SCRAPES))

    def _scrape(self, targets, scrapes):
        samples = [sample for family in self.registry.collect() for sample in family.samples]
        for target in targets:
            for sample in samples:
                if sample.name == "mfu_meter_exit_wait_seconds" and "instance" not in target:
                    continue  # which is not pushed
                gpu = {"gpu_uuid": self._gpu} if sample.name == "mfu_meter_info" else {}
                self._recording.put(sample.name, sample.labels | target | gpu, scrapes, sample.value)
