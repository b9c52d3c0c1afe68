"""`mfu-meter dashboards`, in a checkout and from a wheel."""

import shutil
import subprocess
from pathlib import Path

import pytest

from mfu_meter.cli import main
from tests.support.programs import NOTHING, ROOT, program, run_python

RULES = "prometheus/rules.yml"


def files_in(folder):
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {
        str(path): (folder / path).read_bytes()
        for path in paths
        if {"generator", "targets"}.isdisjoint(path.parts)
    }


SHIPPED = files_in(ROOT / "grafana")


@pytest.mark.slow
def test_an_installed_wheel_writes_all_of_grafana_but_its_generator(tmp_path):
    for name in ("mfu_meter", "grafana", "tests/card"):
        shutil.copytree(
            ROOT / name, f"source/{name}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    Path("source/grafana/prometheus/targets/mfu_meter-mine-0.json").write_text("[]")
    run_python(
        "-m", "build", "--no-isolation", "--outdir", "dist", "source"
    )  # the wheel is made from the sdist
    shutil.rmtree("source")
    (wheel,) = tmp_path.glob("dist/*.whl")
    run_python(
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--target",
        "site",
        wheel,
        imported=NOTHING,
    )
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"bin", "mfu_meter"}
    script = "import sys, mfu_meter.cli as cli; cli.main(['dashboards', 'my stack'])\n"
    script += "print(cli.__file__, 'torch' in sys.modules)"
    out = run_python("-c", script, env={"PYTHONPATH": str(tmp_path / "site")}, imported=NOTHING).stdout
    assert out.endswith(
        f"-f '{tmp_path}/my stack/compose.yaml' up -d\n{tmp_path}/site/mfu_meter/cli/__init__.py False\n"
    )
    assert RULES in SHIPPED and files_in(tmp_path / "my stack") == SHIPPED
    assert list(Path("my stack/prometheus/targets").iterdir()) == [] == list(tmp_path.rglob("*-mine-*"))
    checking = [program("promtool"), "check", "config", "my stack/prometheus/prometheus.yml"]
    subprocess.run(checking, check=True, capture_output=True)


def test_edits_are_lost_only_by_force(tmp_path, capsys):
    folder = tmp_path / "stack"
    assert main(["dashboards", "stack"]) == 0
    (folder / RULES).write_text("mine")
    (folder / "notes.txt").write_text("mine too")
    (folder / "compose.yaml").unlink()
    edited = files_in(folder)
    assert main(["dashboards", "stack"]) == 2 and files_in(folder) == edited
    said = capsys.readouterr().err
    assert RULES in said and "--force" in said
    assert main(["dashboards", "stack", "--force"]) == 0
    assert files_in(folder) == SHIPPED | {"notes.txt": b"mine too"}
    assert f"  compose.yaml\n  {RULES} (replaced)\nStart" in capsys.readouterr().out


def test_a_file_that_windows_has_saved_is_up_to_date(tmp_path, capsys):
    main(["dashboards", "stack"])
    (tmp_path / "stack" / RULES).write_bytes(
        saved := b"\xef\xbb\xbf" + SHIPPED[RULES].replace(b"\n", b"\r\n")
    )
    assert main(["dashboards", '"stack"\r']) == 0
    assert "is up to date" in capsys.readouterr().out and (tmp_path / "stack" / RULES).read_bytes() == saved


@pytest.mark.parametrize(("folder", "reason"), [("file", "Not a directory"), ("", "is not a folder")])
def test_what_is_no_folder_is_one_line(capsys, folder, reason):
    Path("file").write_text("mine")
    assert main(["dashboards", folder]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
