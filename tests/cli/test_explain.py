import json
from pathlib import Path

import pytest
from pytest import approx
from rich.cells import cell_len

from mfu_meter.cli import main
from tests.explain.traces.handmade import H100, kernel, launched, matmul, of_rank, op, write
from tests.support.programs import NOTHING, run_python

CUBE = 2 * 4096**3
# From 10 to 1,010 us: 200 of compute, 500 of communication, 250 idle and 50 of copying.
STEP = [
    *matmul(200, 4096, 4096, 4096),
    kernel("nccl", 110, 710),
    kernel("Memcpy", 960, 1010, category="gpu_memcpy"),
]


@pytest.fixture
def explain(capsys):
    def call(*arguments):
        assert main(["explain", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        if "--json" in arguments:
            return json.loads(out)
        assert all(cell_len(line) <= 80 and line.isprintable() for line in out.split("\n"))
        return " ".join(out.replace("█", "").split())

    return call


def test_the_text_has_every_part(explain):
    text = explain(write(STEP, **H100, **of_rank(2)))
    for part in (
        "1.0 ms on NVIDIA H100 80GB HBM3, rank 2 of 4",
        "compute 20.0% 200.0 us exposed communication 50.0% 500.0 us",
        "exposed copies 5.0% 50.0 us idle 25.0% 250.0 us Compute hides 17% of 600.0 us",
        "matmul 100.0% 200.0 us",
        "nccl communication 1 600.0 us some_kernel matmul 1 200.0 us",
        "mm 4096x4096x4096 bf16 1 200.0 us 687.2 T 69.5% compute",  # CUBE / 200 us, of 989.4 TFLOP/s
        "Verdict: communication-bound. For 50%",
        "Next: Communicate less",
    ):
        assert part in text


def test_an_elementwise_kernel_is_shown_with_its_op_and_without_its_parameters(explain):
    name = "void at::native::elementwise_kernel<4>(int, float*)"
    assert "mul: elementwise_kernel<4> other" in explain(
        write([op("aten::mul", 0, 5), *launched(name, 9, 12, at=1)])
    )


def test_the_json_has_the_documented_keys(explain):
    data = explain("--json", write(STEP, **H100))
    (rank,) = data["ranks"]
    parts = ("total", "compute", "exposed_communication", "exposed_copy", "idle", "communication")
    assert [1e6 * rank[f"{part}_seconds"] for part in parts] == approx([1000, 200, 500, 50, 250, 600])
    assert rank["kernel_seconds"] == approx({"matmul": 200e-6, "attention": 0, "optimizer": 0, "other": 0})
    assert (data["version"], data["slowest_rank"], rank["verdict"]) == (1, None, "communication-bound")
    assert (rank["matmuls"][0]["flops"], rank["top_kernels"][0]["name"]) == (CUBE, "nccl")
    page = (Path(__file__).parents[2] / "docs/internals/profiles.md").read_text(encoding="utf-8")
    keys = [*data, *rank, *rank["matmuls"][0], *rank["top_kernels"][0]]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("flags", "floor_seconds"),
    [
        ("--device mi300x", CUBE / 1307.4e12),
        ("--peak-flops 2e15", CUBE / 2e15),
        ("--peak-flops bf16=800T,fp32=50T", CUBE / 800e12),
        ("--memory-bandwidth 6e11", 3 * 2 * 4096**2 / 6e11),
    ],
)
def test_flags_replace_the_traces_roofline(explain, flags, floor_seconds):
    (rank,) = explain(write(STEP, **H100), "--json", *flags.split())["ranks"]
    assert rank["matmuls"][0]["share_of_roofline"] == approx(floor_seconds / 200e-6)


def test_an_unknown_roofline_names_the_flags_and_both_are_needed(explain):
    assert "687.2 T The roofline in bf16 is unknown: give --device" in explain(write(STEP))
    assert "is unknown" in explain("trace.json", "--peak-flops", "1e15")
    assert "68.7% compute" in explain("trace.json", "--peak-flops", "1e15", "--memory-bandwidth", "3e12")


def test_a_matmul_above_the_roofline_gets_no_share(explain):
    flags = (write(STEP), "--device", "A100 SXM4 80GB")  # whose peak is 312 TFLOP/s
    assert "687.2 T above compute Above the roofline" in explain(*flags)
    (only,) = explain(*flags, "--json")["ranks"][0]["matmuls"]
    assert (only["share_of_roofline"], only["above_roofline"]) == (None, True)


def test_a_folder_of_ranks_is_a_table_and_the_slowest_in_full(explain):
    for rank in range(20):
        joins_at = 9000 if rank == 18 else 4000
        events = [kernel("gemm", 0, joins_at), kernel("nccl", joins_at, 10_000)]
        write(events, f"traces/r{rank}.json", **of_rank(rank, 20))
    Path("traces/notes.txt").write_text("not a trace")
    text = explain("traces")
    assert "15 10.0 ms 40.0% 60.0% 0.0% 0.0% communication-bound 18 10.0 ms 90.0% 10.0%" in text
    assert "and 3 more" in text and "Rank 18 is the slowest" in text and "Verdict: compute-bound" in text
    data = explain("traces", "traces/r3.json", "--json")
    assert ([each["rank"] for each in data["ranks"]], data["slowest_rank"]) == (list(range(20)), 18)


def test_names_from_a_trace_cannot_steer_the_terminal_or_widen_the_text(explain):
    name = "\x1b[2J[red]\n\ud800" + "宽" * 200
    paths = [
        write([kernel(name, 0, 5)], f"\x1b{'宽' * 50}{index}.json", deviceProperties=[{"name": name}])
        for index in range(2)
    ]
    assert r"\x1b[2J[red]\n\ud800" in explain(*paths)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["trace.json", "torn.json"], "torn.json is torn"),
        (["missing.json"], "missing.json cannot be read: No such file"),
        (["empty"], "empty holds no .json or .gz file"),
        ([""], "is not a file"),
        (["trace.json", "--device", "H1000"], "no device called"),
        (["trace.json", "--peak-flops", "989"], "write 989e12"),
        (["trace.json", "--peak-flops", "measure"], "calibrate"),
        (["trace.json", "--memory-bandwidth", "fast"], "--memory-bandwidth"),
        ([], "TRACE"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, reason, capsys):
    Path("torn.json").write_text(write(STEP).read_text()[:-9])
    Path("empty").mkdir()
    assert main(["explain", *arguments]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and reason in err


def test_it_imports_no_torch_and_prints_on_an_ascii_terminal():
    program = """
import sys
from mfu_meter.cli import main
assert main(["explain", "trace.json"]) == main(["explain", "trace.json", "--json"]) == 0
assert "torch" not in sys.modules
"""
    write([*STEP, kernel("é", 10, 20)], **H100)
    assert "###" in run_python("-c", program, env={"PYTHONIOENCODING": "ascii"}, imported=NOTHING).stdout
