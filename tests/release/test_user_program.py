"""A program that was written against release 0.1.0 still runs, with the same answers."""

import re
from pathlib import Path

import pytest

from tests.support.programs import ROOT, TRAINERS, run_python

PROGRAM = Path(__file__).with_name("user_program.py")


@pytest.mark.slow
def test_every_check_of_the_program_passes_on_this_checkout():
    checks = re.findall(r"^@check\ndef (\w+)", PROGRAM.read_text(), re.M)
    lines = run_python(PROGRAM, env={"CUDA_VISIBLE_DEVICES": ""}, imported=TRAINERS).stdout.splitlines()
    assert f"package: {ROOT / 'mfu_meter'}" in lines
    assert [line.removeprefix("passed: ") for line in lines if line.startswith("passed: ")] == checks != []
