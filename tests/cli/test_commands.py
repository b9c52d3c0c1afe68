import json
import re
import sys

import pytest
from pytest import approx

from mfu_meter import Meter
from mfu_meter.cli import main
from mfu_meter.options import read_options
from tests.support.jobs import record
from tests.support.programs import NOTHING, run_python


def test_plan_gives_hours_and_money(cli):
    flags = "--flops 3.6e20 --precision bf16 --mfu 75% --price-per-hour 2.69"
    answer = cli("plan", *flags.split(), "--device", "H100 SXM")
    assert " 134.8 " in answer and "$362.51" in answer  # 3.6e20 / (989.4e12 x 0.75) / 3600 = 134.762


def test_plan_reads_decimal_commas_quotes_and_a_carriage_return(cli):
    flags = "--params 0,600B --tokens 100,000M --mfu 0,750 --count '1' --price-per-hour"
    answer = cli("plan", "--device", "H100 SXM", *flags.split(), '"2,69"\r')
    assert " 134.8 " in answer and "$362.51" in answer  # 6 x 0.6e9 x 100e9 = 3.6e20, as above


def test_run_passes_folders_on_as_absolute_paths_and_none_as_none(tmp_path):
    (tmp_path / "script.py").write_text("""
import os
from mfu_meter.options import read_options
os.chdir("..")
print(read_options({}).run_dir, read_options({}).textfile_dir)
""")
    flags = ("--run-dir", "none", "--textfile-dir", '"out"\r')
    done = run_python("-m", "mfu_meter", "run", *flags, "script.py", env={"MFU_METER_RUN_DIR": "inherited"})
    assert done.stdout == f"None {tmp_path / 'out'}\n"


def test_plan_compares_devices(cli):
    flags = (
        "--params 7B --tokens 1.5T --count 512 --mfu 0.4 --goodput 90% --price-per-hour $3 --price-per-hour 1"
    )
    answer = cli("plan", *flags.split(), "--device", "h200", "--device", "l40s")
    for peak, price in ((989.4e12, 3), (362e12, 1)):
        device_hours = 6 * 7e9 * 1.5e12 / (peak * 0.4 * 0.9) / 3600
        assert f"{device_hours / 512:,.1f} {device_hours / 512 / 24:,.1f} {device_hours:,.1f}" in answer
        assert f"${device_hours * price:,.2f}" in answer


def test_plan_scales_a_run_to_more_tokens(cli, clock):
    with Meter(run_dir="run", peak_flops=1e12, flops_per_step=4e11, price_per_hour=2) as meter:
        for _ in range(10):
            with meter.step(tokens=1000):
                clock.sleep(1)
    assert "100.0 4.2 100.0 $200.00" in cli("plan", "run", "--tokens", "360M")  # at 1,000 tokens a second


def test_peaks_lists_a_device_its_choices_or_the_table(cli):
    assert "989.4" in cli("peaks", "h100", "sxm") and "756" not in cli("peaks", "h100", "sxm")
    assert {"989.4", "756", "835.5"} <= set(cli("peaks", "H100").split())
    assert "L40S" in cli("peaks", "--all") and "3350" in cli("peaks", "h100", "sxm")
    assert "This machine trains on" in cli("peaks")


def test_calibrate_prints_a_peak_that_the_meter_accepts(cli):
    answer = cli("calibrate", "--device", "cpu", "--seconds", "0.05")
    peaks = read_options({"peak_flops": re.search(r"MFU_METER_PEAK_FLOPS=(\S+)", answer)[1]}).peak_flops
    assert peaks == approx(json.loads(re.search(r"peak_flops=(\{.*?\})", answer)[1]))
    assert {"fp32", "bf16"} <= set(peaks) and re.search(r"memory [\d.]+ [MG]B/s", answer)
    assert read_options({"memory_bandwidth": re.search(r"_BANDWIDTH=(\S+)", answer)[1]}).memory_bandwidth


def test_report_finds_the_run_under_a_trainers_folder(cli, clock):
    record(clock, "out/mfu_runs/mine", [1], run="mine")
    assert "mfu_meter: mine" in cli("report", "out")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("plan --flops 1e20 --device H100", "H100 SXM"),
        ("plan --flops 1e20 --device H201", "did you mean"),
        ("plan --flops 1e20", "--device"),
        ("plan --params 7B --device H200", "--tokens"),
        ("plan --flops lots --device H200", "3.6e20"),
        ("plan --flops 1e20 --device H200 --mfu 40", "40%"),
        ("plan --flops 1e20 --device H200 --mfu 0", "above 0%"),
        ("plan --flops 1e20 --device H200 --count 1.5", "whole"),
        ("plan --flops 1e20 --device T4", "no bf16 peak"),
        ("plan --params 1e200 --tokens 1e200 --device H200", "exponents"),
        ("plan --flops 1 --device H200 --price-per-hour 1 --price-per-hour 2", "2 prices"),
        ("plan --flops 1e20 --device H200 --price-per-hour 1,500", "1.500 or 1500"),
        ("plan --flops 1e20 --device H200,B200 --price-per-hour 3,5", "one price or a list"),
        ("plan --flops 3,125e20 --device H200", "3.125e20 or"),
        ("plan --params 6,738B --tokens 1T --device H200", "6.738B or 6738B"),
        ("plan --params 7B --tokens 1,500T --device H200", "1.500T or 1500T"),
        ("peaks Acme", "no device"),
        ("report", "RUN_DIR"),
        ("report nowhere", "not a folder"),
        ("report .", "holds no run"),
        ("report broken/torn", "ledger.json is torn"),
        ("report runs/good --html nowhere/page.html", "cannot be written"),
        ("compare runs/good runs/empty", "no timed step"),
        ("compare runs/good runs/causal", "attention"),
        ("compare runs/good runs/good --max-mfu-drop lots", "40%"),
        ("calibrate --device abacus", "cannot be used"),
        ("demo --seconds soon", "--seconds"),
        ("demo --peak-flops 989", "989e12"),
        ("run", "needs a script"),
        ("run missing.py", "no file missing.py"),
        ("run --port http train.py", "--port 'http'"),
        ("fly", "invalid choice"),
    ],
)
def test_bad_input_is_one_line_and_status_2(capsys, clock, monkeypatch, tmp_path, line, says):
    monkeypatch.setattr("sys.argv", ["mfu-meter"])
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "broken/torn").mkdir(parents=True)
    (tmp_path / "broken/torn/ledger.json").write_text('{"format": "mfu')
    for name, seconds in (("good", [1]), ("empty", []), ("causal", [1])):
        if name in line:
            record(clock, f"runs/{name}", seconds, attention="causal" if name == "causal" else "full")
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1) and says in err


def test_the_quick_commands_import_no_torch(clock):
    record(clock, "run", [1, 1])
    script = """
import contextlib, sys
from mfu_meter.cli import main
for line in ("peaks H200", "plan --flops 1e20 --device H200", "report run --html x", "compare run run"):
    assert main(line.split()) == 0
for line in ("--help", "run --help", "demo --help", "calibrate --help", "plan --help", "compare --help"):
    with contextlib.suppress(SystemExit):
        main(line.split())
print("torch" in sys.modules)
"""
    assert run_python("-c", script, imported=NOTHING).stdout.endswith("False\n")


def numbers_in(record):
    """Each number's container and key, at any depth."""
    for key, item in record.items() if isinstance(record, dict) else enumerate(record[:1]):
        if isinstance(item, dict | list):
            yield from numbers_in(item)
        elif type(item) in (int, float) and key != "version":
            yield record, key


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        ("report run", "mfu_meter.report.sentences.overview"),
        ("report run --json", "mfu_meter.report.job.stopped_early"),
        ("plan run", "mfu_meter.run_dir.folder.select_ranks"),
        ("compare run run", "mfu_meter.report.compare._useful_work"),
    ],
)
@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError, KeyError, TypeError, RuntimeError])
def test_a_fault_in_our_code_is_not_blamed_on_the_files(clock, monkeypatch, line, broken, error):
    def fail(*arguments):
        raise error("ours")

    record(clock, "run", [1])
    monkeypatch.setattr(broken, fail)
    with pytest.raises(error, match="ours"):
        main(line.split())


@pytest.mark.slow
@pytest.mark.parametrize("line", ["report run --json a.json --html a.html", "compare run run", "plan run"])
def test_no_damaged_figure_gives_a_traceback(clock, tmp_path, line):
    record(clock, "run", [1, 2, 1], peak_flops={"fp32": 1e7, "bf16": 1e8}, price_per_hour=1)
    (path,) = tmp_path.glob("run/ranks/*.json")
    whole = json.loads(path.read_text())
    for part, key in list(numbers_in(whole)):
        kept = part[key]
        for part[key] in (0, 1e-320, 10**59):
            path.write_text(json.dumps(whole))
            assert main(line.split()) in (0, 2, *[1] * line.startswith("compare")), key
        part[key] = kept


def test_an_unset_variable_is_not_the_current_folder(cli, clock):
    record(clock, "run", [1])
    cli("compare", "run", "", status=2)
