"""`explain="profile"`: captures a few steps of a live run, and has their trace read in the background."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mfu_meter.base.breakdown import Profile
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems, describe
from mfu_meter.explain.capture import Capture, can_switch_profiler
from mfu_meter.explain.traces import profile_of
from mfu_meter.torch_glue.private import moved, never_compiled
from mfu_meter.torch_glue.private_profiler import NEEDED_TO_PROFILE

# Above the JSON of `capture.MOST_NODES` nodes. This catches steps that run many ops without a gradient.
_MOST_TRACE_BYTES = 256 * 2**20
_NO_PROFILE = 'explain="profile" has no profile, since'


class LiveProfiler:
    """`start`, `stop` and `abandon` are for the training thread. Any thread may read its results.

    A capture can end by itself: at a fork, after which `start` may be called again, or with `has_given_up`.
    Then `is_running` is False, and `stop` does nothing.
    """

    def __init__(self, problems: Problems) -> None:
        self.has_given_up = False
        self.profile: Profile | None = None
        self._problems = problems
        self._capture: Capture | None = None
        self._has_device = False
        self._reader: threading.Thread | None = None
        self._is_closed = False
        self._switching_seconds = 0.0
        self._reading_seconds = 0.0  # kept apart, since the reader's thread writes it

    @property
    def is_running(self) -> bool:
        return self._capture is not None and self._capture.is_recording

    @property
    def has_room(self) -> bool:
        """Whether the capture could hold as much again. For the training thread."""
        return self._capture is not None and self._capture.share_of_limit <= 0.5

    @property
    def is_reading(self) -> bool:
        """Reading holds the GIL, so a step that runs meanwhile is slowed, and its time is not to be trusted."""
        return self._reader is not None and self._reader.is_alive()

    @property
    def cost_seconds(self) -> float:
        """Starting, stopping and reading. How much the steps were slowed is not known here."""
        return self._switching_seconds + self._reading_seconds

    def watch(self, until: Cleanup) -> None:
        """Nothing is installed yet: a capture looks for other profilers as it begins."""
        until.add(self._close)

    @never_compiled
    def start(self, device: torch.device) -> bool:
        if self.has_given_up or self._is_closed or self.is_running:
            return False
        self._switch("starting the profiler", partial(self._begin, device))
        return self.is_running

    @never_compiled
    def stop(self, steps: int) -> None:
        if self._capture is not None:
            self._switch("stopping the profiler", partial(self._capture.end, partial(self._read_soon, steps)))

    @never_compiled
    def abandon(self) -> None:
        if self._capture is not None:
            self._switch("stopping the profiler", self._capture.end)

    def wait(self, seconds: float) -> None:
        if self._reader is None:
            return
        self._reader.join(seconds)
        if self._reader.is_alive():
            self.give_up(f"its trace had not been read {seconds:g} s after the run ended.")

    def _begin(self, device: torch.device) -> None:
        traced = {activity.name.lower() for activity in torch.profiler.supported_activities()}
        if device.type not in traced or not torch.profiler.kineto_available():
            self.give_up(f"this torch's profiler cannot trace a device of the type {device.type!r}.")
        elif name := moved(NEEDED_TO_PROFILE):
            self.give_up(f"this version of torch has no {name}.")
        elif can_switch_profiler(device):
            self._has_device = device.type != "cpu"
            self._capture = Capture(device, self._problems, self.give_up)
            if not self._is_closed:  # `_close` either sees the capture, or has been seen here
                self._capture.begin()

    def _close(self) -> None:
        self._is_closed = True
        self.abandon()

    def _switch(self, doing: str, action: Callable[[], None]) -> None:
        began = time.perf_counter()
        try:
            action()
        except Exception as error:
            self.has_given_up = True
            self._problems.failed(doing, error)
        self._switching_seconds += time.perf_counter() - began

    def give_up(self, reason: str) -> None:
        self.has_given_up = True
        self._problems.warn(f"{_NO_PROFILE} {reason}", key=_NO_PROFILE)

    def _read_soon(self, steps: int, result: Any) -> None:
        reader = threading.Thread(target=self._read, args=(steps, result), name="mfu_meter", daemon=True)
        reader.start()
        self._reader = reader

    def _read(self, steps: int, result: Any) -> None:
        began = time.thread_time()
        try:
            profile = _profile_in(result)
        except Exception as error:
            self.has_given_up = True
            self._problems.count(
                f"{_NO_PROFILE} its trace could not be saved and read ({describe(error)}). It goes to the "
                "folder that TMPDIR names.",
                key=_NO_PROFILE,
            )
        else:
            if self._has_device and not profile.has_device:
                self.give_up(
                    "the profiler saw no kernel on the device. With KINETO_LOG_LEVEL=2, torch says why."
                )
            else:
                self.profile = replace(profile, steps=steps)
        self._reading_seconds += time.thread_time() - began


def _profile_in(result: Any) -> Profile:
    # The folder is removed even if Python exits while this thread is reading.
    with tempfile.TemporaryDirectory(prefix="mfu_meter-") as folder:
        most = f"{_MOST_TRACE_BYTES // 2**20} MiB"
        if shutil.disk_usage(folder).free < _MOST_TRACE_BYTES:  # the run may need what is left
            raise OSError(f"{Path(folder).parent} has under {most} free")
        path = Path(folder, "trace.json")
        result.save(str(path))  # which raises nothing if it fails, and leaves no file or half of one
        if path.stat().st_size > _MOST_TRACE_BYTES:
            raise ValueError(f"it is larger than {most}")
        return profile_of(path)
