"""Small traces in Kineto's format. Times are in microseconds."""

import json
from itertools import count
from pathlib import Path

from mfu_meter.explain.traces.analysis import analyze
from mfu_meter.explain.traces.files import read_trace

H100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132}]}
_correlations = count(1)


def event(category, name, start, end, *, pid=100, tid=100, **arguments):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": arguments}


def kernel(name, start, end, *, category="kernel", pid=0, **arguments):
    return event(category, name, start, end, pid=pid, tid=7, **arguments)


def op(name, start, end, *, dims=None, dtype="c10::BFloat16", tid=100):
    inputs = {"Input Dims": dims, "Input type": [dtype] * len(dims)} if dims else {}
    return event("cpu_op", name, start, end, tid=tid, **inputs)


def annotation(name, start, end, *, tid=100):
    return event("user_annotation", name, start, end, tid=tid)


def launched(name, start, end, *, at, tid=100, by="cuda_runtime", category="kernel"):
    """A kernel, and the host's call that launched it."""
    correlation = next(_correlations)
    launch = event(by, "cudaLaunchKernel", at, at + 1, tid=tid, correlation=correlation)
    return [launch, kernel(name, start, end, category=category, correlation=correlation)]


def matmul(microseconds, m, k, n, *, dtype="c10::BFloat16", name="some_kernel", start=0):
    host = op("aten::mm", start, start + 5, dims=[[m, k], [k, n]], dtype=dtype)
    return [host, *launched(name, start + 10, start + 10 + microseconds, at=start + 1)]


def of_rank(rank, world_size=4):
    return {"distributedInfo": {"rank": rank, "world_size": world_size}}


def write(events, name="trace.json", **fields):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 1, **fields, "traceEvents": events}))
    return path


def analysis_of(events, **fields):
    return analyze(read_trace(write(events, **fields)))


def microseconds_by_kind(events):
    seconds = analysis_of(events).profile.kernel_seconds
    return {kind: round(1e6 * each, 3) for kind, each in seconds.items() if each}
