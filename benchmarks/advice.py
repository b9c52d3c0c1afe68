"""What the report's advice promises, against what following it saves.

python -m benchmarks.advice [JOB ...] [--device cuda] [--seconds 3] [--no-compile]

Each job runs, gets the first finding's fix, and runs again, until no advice is left. In each round every other fix is
tried too, to see whether the report has missed a larger gain. Gains are shares of the time for a sample.
"""

import argparse
import gc
import re
import sys
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks.machine import describe_machine, quieten
from benchmarks.ordinary_jobs import JOBS, Stopwatch
from mfu_meter.report.finding import FEWEST_STEPS
from mfu_meter.report.findings import findings_of
from mfu_meter.report.step_times import train_share

FIXES = {  # by the kind of finding
    "precision": "bf16",
    "batch_size": "batch_size",
    "optimizer": "fused",
    "recomputation": "checkpointing",
    "padding": "padded",
    "data_wait": "workers",
    **dict.fromkeys(("eager", "memory_bound", "launch_bound"), "compiled"),
}
NOISE = 0.05  # between two runs of the same settings, on a shared machine
WORTHWHILE = 0.2  # a gain that must not go unnamed


class Advice(NamedTuple):
    fix: str
    value: object
    gain: float
    is_bound: bool


class Round(NamedTuple):
    samples_per_second: float
    advice: list[Advice]
    measured: dict[str, float]  # by fix

    @property
    def names_the_largest_gain(self):
        """Among its first two findings."""
        best = max(self.measured.values(), default=0)
        named = max((self.measured[each.fix] for each in self.advice[:2]), default=0)
        return named >= best - NOISE or best < WORTHWHILE

    @property
    def keeps_its_bounds(self):
        return all(self.measured[each.fix] <= each.gain + NOISE for each in self.advice if each.is_bound)


def value_in(fix, action):
    """The setting, as a user would read it off the advice."""
    if fix in ("batch_size", "workers"):
        return int(re.search(rf"{fix}=(\d+)", action)[1])
    if fix == "compiled":
        return "reduce-overhead" if "reduce-overhead" in action else "default"
    return fix in ("bf16", "fused")


def rounds_of(name, device, seconds, *, compiles=True):
    job, settings = JOBS[name]
    runs = {}

    def run(settings, seconds=seconds):
        if settings not in runs:
            torch.compiler.reset()
            gc.collect()
            torch.manual_seed(0)
            report = job(settings, device, stopwatch := Stopwatch(device, seconds))._core.job()
            if report.sums.timed_steps < FEWEST_STEPS:  # at first, the meter counts each new length
                return run(settings, 3 * seconds)
            advice = [
                Advice(fix, value_in(fix, each.action), each.gain / train_share(report), each.is_bound)
                for each in findings_of(report)
                if (fix := FIXES.get(each.kind)) and (compiles or fix != "compiled")
            ]
            runs[settings] = (
                stopwatch.samples_per_second,
                advice,
                (report.sums.bf16_mfu or 0) < (report.sums.mfu or 0),
            )
        return runs[settings]

    while True:
        speed, advice, has_faster_bf16 = run(settings)
        others = {"batch_size": 2 * settings.batch_size, "fused": True}
        others |= {"bf16": True} if has_faster_bf16 else {}  # an emulated bf16 would take minutes
        others |= {"compiled": settings.compiled or "default"} if compiles else {}
        others |= {fix: False for fix in ("checkpointing", "padded") if getattr(settings, fix)}
        others |= {"workers": 4} if settings.workers == 0 else {}
        tried = others | {each.fix: each.value for each in advice}
        changed = {fix: replace(settings, **{fix: value}) for fix, value in tried.items()}
        yield Round(speed, advice, {fix: 1 - speed / run(each)[0] for fix, each in changed.items()})
        if not advice or changed[advice[0].fix] == settings:
            return
        settings = changed[advice[0].fix]


def describe(each):
    named = [
        f"{advice.fix}={advice.value} {'up to ' * advice.is_bound}{advice.gain:.0%} / {each.measured[advice.fix]:.0%}"
        for advice in each.advice
    ]
    unnamed = {
        fix: gain for fix, gain in each.measured.items() if fix not in {each.fix for each in each.advice}
    }
    best = max((fix for fix in unnamed if unnamed[fix] > 0), key=unnamed.get, default=None)
    return f"{each.samples_per_second:,.1f} | {'; '.join(named) or 'none'} | " + (
        f"{best} {unnamed[best]:.0%}" if best else "-"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--no-compile", action="store_true")
    arguments = parser.parse_args()
    quieten()
    print(describe_machine(), "\n")
    print(
        "| Job | Samples/s | Findings, promised / measured | The best fix that it did not name |\n|---|--:|---|---|"
    )
    holds = True
    for name in arguments.jobs:
        for each in rounds_of(name, arguments.device, arguments.seconds, compiles=not arguments.no_compile):
            is_right = each.names_the_largest_gain and each.keeps_its_bounds
            print(f"| {name} | {describe(each)} |{'' if is_right else ' MISSED'}", flush=True)
            holds &= is_right
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
