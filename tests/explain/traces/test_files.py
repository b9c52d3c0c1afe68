import gzip
import json
from pathlib import Path

import pytest
from pytest import approx

from mfu_meter.explain.traces import BadTrace, files, profile_of
from tests.explain.traces.handmade import event, kernel, microseconds_by_kind, op, write

TEXT = json.dumps({"traceEvents": [kernel("NAME", 0, 10), kernel("b", 30, 40)]}, indent=1)
PLAIN = TEXT.encode()
PACKED = gzip.compress(PLAIN)


def holding(*events):
    return json.dumps({"traceEvents": events}).encode()


READABLE = {
    "plain": PLAIN,
    "gzipped": PACKED,
    "gzipped in two parts": gzip.compress(PLAIN[:50]) + gzip.compress(PLAIN[50:]),
    "BOM": TEXT.encode("utf-8-sig"),
    "gzipped BOM": gzip.compress(TEXT.encode("utf-8-sig")),
    "UTF-16": TEXT.encode("utf-16"),
    "raw bytes in a name": PLAIN.replace(b"NAME", b"\xff\x01\n"),
    "older categories": PLAIN.replace(b'"kernel"', b'"Kernel"'),
    "quoted numbers": PLAIN.replace(b'"ts": 30', b'"ts": "30"').replace(b'"pid": 0', b'"pid": "GPU 0"'),
}
UNREADABLE = {
    "empty": (b"", "is empty"),
    "blank": (gzip.compress(b" \n"), "is empty"),
    "torn": (PLAIN[:-20], "is torn"),
    "torn gzip": (PACKED[:-20], "damaged gzip"),
    "garbled gzip": (PACKED[:20] + bytes(30) + PACKED[50:], "damaged gzip"),
    "binary": (b"PK\x03\x04\xff\xfe", "is not a trace"),
    "other JSON": (b'{"version": 1}', "is not a trace"),
    "events that are no list": (b'{"traceEvents": 3}', "is not a trace"),
    "nested without end": (b'{"traceEvents": ' + b"[" * 500_000, "is torn"),
    "a browser's": (holding(event("devtools.timeline", "Paint", 0, 5)), "no kernels and no torch ops"),
    "no time": (holding(kernel("a", 5, 5), kernel("b", 0, 1e-320)), "no kernels and no torch ops"),
    "lost kernels": (holding(op("aten::mm", 0, 5), event("cuda_runtime", "cudaLaunchKernel", 1, 2)), "CUPTI"),
    **{
        f"dur {str(duration)[:5]}": (holding({**kernel("a", 0, 5), "dur": duration}), "'a' has no usable ts")
        for duration in (None, "soon", [], -1, float("nan"), float("inf"), 10**400)
    },
}


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("content", READABLE.values(), ids=READABLE)
def test_a_file_is_read_by_its_content_whatever_its_name(content, name):
    Path(name).write_bytes(content)
    profile = profile_of(Path(name))
    assert (profile.total_seconds, profile.idle_seconds) == approx((40e-6, 20e-6))


@pytest.mark.parametrize(("content", "reason"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_bad_file_is_refused_with_its_reason(content, reason):
    Path("trace.json").write_bytes(content)
    with pytest.raises(BadTrace, match=reason):
        profile_of(Path("trace.json"))


@pytest.mark.parametrize("odd", [None, "text", -1, 1.5, True, [[]], {"a": {}}])
@pytest.mark.parametrize("field", ["name", "pid", "tid", "args"])
def test_odd_fields_that_hold_no_time_change_no_time(field, odd):
    arguments = {"correlation": odd, "Input Dims": odd, "Input type": odd}
    events = [{**kernel("a", 0, 7, **arguments), field: odd}, {**op("aten::mm", 0, 5), field: odd}]
    path = write([*events, odd, {"ph": odd, "cat": odd}], deviceProperties=odd, distributedInfo=odd)
    assert profile_of(path).compute_seconds == approx(7e-6)


@pytest.mark.parametrize("correlation", [5, "5", 5.0])
def test_a_kernel_finds_its_launch_however_the_number_is_written(correlation):
    launch = event("cuda_runtime", "cudaLaunchKernel", 1, 2, correlation=5)
    events = [op("aten::mm", 0, 3), launch, kernel("a", 10, 17, correlation=correlation)]
    assert microseconds_by_kind(events) == {"matmul": 7}


def test_a_host_op_that_never_ended_takes_no_time():
    assert microseconds_by_kind([op("aten::add", 0, 30), {**op("aten::mm", 40, 0), "dur": -1}]) == {
        "other": 30
    }


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_on_the_unpacked_size(pack, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 3_000_000)
    path = Path("trace")
    path.write_bytes(pack(PLAIN.ljust(3_000_000)))
    assert profile_of(path).total_seconds == approx(40e-6)
    path.write_bytes(pack(PLAIN.ljust(3_000_001)))
    with pytest.raises(BadTrace, match="over the limit of 3 MB"):
        profile_of(path)
