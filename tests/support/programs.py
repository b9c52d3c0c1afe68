"""Real programs on loopback: Prometheus and its relatives, and Python in another process."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import fork_server, relay
from tests.support.time import eventually

ROOT = Path(__file__).parents[2]
# What a program may find imported as it starts.
NOTHING = ()
TORCH = ("torch", "torch._dynamo", "torch.distributed.run", "fvcore.nn", "prometheus_client", "rich.console")
TRAINERS = (*TORCH, "lightning", "transformers.trainer", "transformers.models.llama.modeling_llama", "peft")


def program(*names):
    """The path of the first that is installed. A missing one skips the test, and in CI fails it."""
    for name in names:
        if path := shutil.which(name):
            return path
    if os.environ.get("CI"):
        pytest.fail(f"{names[0]} is not installed")
    pytest.skip(f"{names[0]} is not installed")


def _own_ports():
    """Each worker has its own, below those that the system gives to connections, and with room after each."""
    first = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
    return cycle(random.Random().sample(range(first, first + 1000, 8), 125))


_PORTS = _own_ports()


def can_bind(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def free_port():
    return next(filter(can_bind, _PORTS))


def get(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def answers(url):
    try:
        get(url)
    except OSError:
        return False
    return True


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(port):
    return samples_in(get(f"http://127.0.0.1:{port}/metrics"))


def value(samples, name, **labels):
    """The one sample of `mfu_meter_<name>` with these labels, or None."""
    found = [s.value for s in samples if s.name == f"mfu_meter_{name}" and labels.items() <= s.labels.items()]
    assert len(found) <= 1, f"{name} is repeated"
    return found[0] if found else None


@contextmanager
def serving(path, *flags, ready="/-/ready"):
    """Run a Prometheus program on a free loopback port, and give its URL."""
    address = f"127.0.0.1:{(port := free_port())}"
    is_up = (lambda: answers(f"http://{address}{ready}")) if ready else (lambda: listens(port))
    command = [path, f"--web.listen-address={address}", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: process.poll() is not None or is_up())
            assert process.poll() is None, f"{command} ended with {process.returncode}"
            yield f"http://{address}"
        finally:
            process.kill()


@contextmanager
def prometheus(folder, scrape_config=None, interval="250ms", flags=(), rule_files=(), **settings):
    """Its data is in `folder / "data"`, where a test may have put history."""
    jobs = [{"job_name": "training", **scrape_config}] if scrape_config else []
    # Replicas differ in an external label, from which each picks its own moment within the interval.
    shared = {"scrape_interval": interval, "external_labels": {"replica": folder.name}}
    config = folder / "prometheus.yml"
    config.write_text(
        json.dumps(
            {"global": shared, "scrape_configs": jobs, "rule_files": [*map(str, rule_files)], **settings}
        )
    )
    own = (f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}")
    with serving(program("prometheus"), *own, *flags) as url:
        yield url


def query(url, promql, at=None):
    """Pairs of labels and value."""
    arguments = urllib.parse.urlencode({"query": promql, **({"time": at} if at else {})})
    result = json.loads(get(f"{url}/api/v1/query?{arguments}"))["data"]["result"]
    return [(series["metric"], float(series["value"][1])) for series in result]


class _Relayed(subprocess.Popen):
    def send_signal(self, number):
        super().send_signal(relay.KILL if number == signal.SIGKILL else number)


def start_python(*arguments, env=None, imported=TORCH, on_gpu=False, **options):
    """Python with this checkout importable, and with no GPU in sight unless it is `on_gpu`.

    It has `imported` these modules already. Pass `NOTHING` where the imports or the interpreter's start matter.
    """
    shared = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *_inherited_path()])}
    shared |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    options["env"], arguments = {**shared, **(env or {})}, list(map(str, arguments))
    if on_gpu or not imported or not hasattr(os, "pidfd_open"):
        return subprocess.Popen([sys.executable, *arguments], **options)
    address = fork_server.address_of(imported, shared)
    return _Relayed([sys.executable, "-I", "-S", relay.__file__, address, *arguments], **options)


def _inherited_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def run_python(*arguments, status=0, env=None, **options):
    with start_python(*arguments, env=env, **options) as process:
        try:
            out, err = process.communicate(timeout=500)
        finally:
            process.kill()
    assert process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(arguments, status, out, err)


def torchrun(*arguments, **options):
    """Two real processes, which meet on loopback."""
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *arguments, **options)
