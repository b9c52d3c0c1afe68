"""Runs Python in a process group of its own, which is killed when its time is up."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
interrupted = threading.Event()  # once set, every deadline has passed


def is_past(deadline):
    return interrupted.is_set() or time.monotonic() >= deadline


def run_python(arguments, is_overdue, stdout, stderr=subprocess.STDOUT):
    """The exit status, or None if `is_overdue()` came true first. The checkout is importable in it."""
    environment = {
        **os.environ,
        # The first GPU only, since the Hugging Face Trainer would spread over all that it sees.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "PYTHONPATH": os.pathsep.join([str(ROOT), *map(os.path.abspath, _python_path())]),
        "PYTHONUTF8": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each process starts a compile worker for each core
    }
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        while process.poll() is None and not is_overdue():
            time.sleep(0.05)
        return process.poll()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its loader workers too
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            process.wait(5)


def describe_exit(status):
    return (
        f"died of signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )


def _python_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
