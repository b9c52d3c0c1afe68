"""A live capture, with torch's real profiler."""

import json
from pathlib import Path

from tests.support.programs import run_python

CASES = Path(__file__).with_name("profiler_cases.py")
# glibc then unmaps the profiler's blocks as they are freed, so that a write to one is a crash.
UNMAPPING = {"MALLOC_MMAP_THRESHOLD_": "32768"}


def test_each_case_in_a_process_of_its_own():
    """One test, so that torch is imported once. `python profiler_cases.py NAME` runs a single case."""
    statuses = json.loads(run_python(CASES, env=UNMAPPING).stdout)
    assert len(statuses) > 20
    failures = [
        f"{name}: exit status {status}\n{Path(name, 'stderr').read_text()}"
        for name, status in statuses.items()
        if status
    ]
    assert not failures, "\n".join(failures)
    assert list(Path().glob("*/tmp/mfu_meter*")) == []
