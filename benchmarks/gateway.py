"""What pushes cost a Pushgateway, by the ranks that it holds, with its consistency check and without.

python -m benchmarks.gateway

It reads the gateway's own CPU time, so other work on the machine matters little. It needs Linux.
"""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from benchmarks.machine import describe_machine
from mfu_meter import Meter
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.push import Push, period_seconds

NO_CHECK = "--push.disable-consistency-check"
CASES = ((64, ()), (128, ()), (256, ()), (256, (NO_CHECK,)), (1024, (NO_CHECK,)))
SCRAPE_INTERVAL_SECONDS = 15
LEAST_CPU_SECONDS = 1  # for each figure, as the kernel counts in hundredths


@contextmanager
def gateway(program, *flags):
    """Its URL, and a function that gives the CPU time that it has used."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program, f"--web.listen-address={address}", "--persistence.file=", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:

        def cpu_seconds():
            with open(f"/proc/{process.pid}/stat") as file:
                user, system = file.read().rpartition(")")[2].split()[11:13]
            return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

        try:
            while process.poll() is None and not answers(f"http://{address}/-/ready"):
                time.sleep(0.05)
            yield f"http://{address}", cpu_seconds
        finally:
            process.kill()


def get(url):
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})  # as Prometheus asks
    with urllib.request.urlopen(request, timeout=120) as response:
        return response.read()


def answers(url):
    with suppress(OSError):
        return bool(get(url))
    return False


def one_rank():
    """The figures of a rank that has trained and saved."""
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64))
    ids = torch.ones(8, 8).long()
    with Meter(model, run="llama-8b-471100", port=None, price_per_hour=2, summary=False) as meter:
        with meter.phase("checkpoint"):
            pass
        for _ in range(200):
            with meter.step(ids):
                model(ids).sum().backward()
        return meter._core.details()


def cost_of(action, cpu_seconds):
    began, times = cpu_seconds(), 0
    while (spent := cpu_seconds() - began) < LEAST_CPU_SECONDS:
        action(times)
        times += 1
    return spent / times


def measure(program, details, ranks, *flags):
    """The CPU seconds of one push and of one scrape, once every rank has pushed."""
    with gateway(program, *flags) as (url, cpu_seconds):
        pushes = [
            Push(url, MeterCollector(partial(replace, details, rank=rank), {}, "1.0"))
            for rank in range(ranks)
        ]
        for push in pushes:
            push()
        per_push = cost_of(lambda turn: pushes[turn % ranks](), cpu_seconds)
        return per_push, cost_of(lambda _: get(f"{url}/metrics"), cpu_seconds)


def main():
    program = shutil.which("prometheus-pushgateway") or shutil.which("pushgateway")
    if not program:
        print("Skipped: no Pushgateway is installed.")
        return
    version = subprocess.run([program, "--version"], capture_output=True, text=True)
    print(f"{describe_machine()}, {(version.stdout + version.stderr).split(' (')[0]}")
    print("ranks  check  ms a push  ms a scrape  cores")
    details = one_rank()
    for ranks, flags in CASES:
        push, scrape = measure(program, details, ranks, *flags)
        cores = push * ranks / period_seconds(ranks) + scrape / SCRAPE_INTERVAL_SECONDS
        check = "off" if flags else "on"
        print(f"{ranks:5}  {check:5}  {1000 * push:9.1f}  {1000 * scrape:11.0f}  {cores:5.2f}", flush=True)


if __name__ == "__main__":
    main()
