"""The core of a meter that is off."""

from collections.abc import Callable
from typing import Any

from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.models import Models
from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides
from mfu_meter.report.job import Job
from mfu_meter.report.text import report_text
from mfu_meter.snapshot import Details
from mfu_meter.timing.step import TRAIN
from mfu_meter.torch_glue.private import never_compiled


class _Unreported(Problems):
    def warn(self, message: str, *, key: str | None = None) -> None:
        pass


class NullCore:
    """It records nothing and warns of nothing. It may hold the last figures of a core in another process."""

    is_open = False
    port = None

    def __init__(self, details: Details | None = None, state: dict[str, Any] | None = None) -> None:
        self.loop = LoopState()
        self.models = Models([])
        self.problems: Problems = _Unreported()
        self.closing = Cleanup()
        self.is_left_over: Callable[[list[nn.Module]], bool] = bool
        self._details = details
        self._state = state or {}

    @never_compiled
    def begin_step(self, batch: Any, overrides: Overrides = NO_OVERRIDES, kind: str = TRAIN) -> bool:
        return False

    def add_call(self, batch: Any, *, is_new_batch: bool, is_own: bool = False) -> None:
        pass

    def end_step(self) -> None:
        pass

    def abandon_step(self, *, was_eval: bool = False) -> None:
        pass

    @never_compiled
    def enter(self, phase: str) -> bool:
        return False

    def leave(self, phase: str, has_raised: bool = False) -> None:
        pass

    @never_compiled
    def begin_rollout(self) -> bool:
        return False

    def end_rollout(self) -> None:
        pass

    def expect_training(self) -> None:
        pass

    def expect_steps(self, total: int, done: int | None = None) -> None:
        pass

    def watch_passes(self) -> None:
        pass

    def recent(self) -> dict[str, float]:
        return {}

    def details(self) -> Details:
        return self._details or Details(run="")

    def job(self) -> Job | None:
        return Job([self._details], is_from_rank=True) if self._details else None

    def report(self) -> str:
        return report_text([self._details]) if self._details else ""

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, data: object) -> None:
        pass

    def start_over(self) -> None:
        pass

    def close(self, failed: bool | None = None) -> None:
        pass

    def close_after(self, error: BaseException | None) -> None:
        pass
