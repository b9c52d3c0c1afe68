"""Reads where another thread is, without touching it. It reads no variable and no file, and keeps no frame."""

import dis
import site
import sysconfig
from functools import cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from mfu_meter.base.text import as_text
from mfu_meter.base.threads import frames_by_thread, frames_from

_MOST_LINES = 40  # the innermost
_METER = f"{Path(__file__).parents[1]}/"
_MODULE_CALLS = "torch/nn/modules/module.py"
# A thread whose innermost frame is in one of these is inside a collective, or waits for a send or a receive.
_COMMUNICATING = tuple(
    f"torch/{name}"
    for name in (
        "distributed/distributed_c10d.py",
        "distributed/_functional_collectives.py",
        "nn/parallel/distributed.py",
    )
)


class _Line(NamedTuple):
    code: CodeType
    instruction: int
    number: int | None

    def __str__(self) -> str:
        return as_text(f"{self.code.co_filename}:{self.number} in {self.code.co_name}")


class Stack(NamedTuple):
    lines: tuple[_Line, ...]  # the innermost is last

    @staticmethod
    def of(thread: int) -> "Stack":
        frames = frames_from(frames_by_thread().get(thread))
        lines = [_Line(each.f_code, each.f_lasti, each.f_lineno) for each in frames]
        return Stack(tuple(each for each in reversed(lines) if not each.code.co_filename.startswith(_METER)))

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(map(str, self.lines[-_MOST_LINES:]))

    @property
    def own_line(self) -> str | None:
        own = (each for each in reversed(self.lines) if not each.code.co_filename.startswith(_libraries()))
        return next(map(str, own), None)

    @property
    def in_model(self) -> tuple[_Line, ...]:
        """As far as its innermost call of a module. That changes as a pass goes from layer to layer."""
        calls = [
            index for index, each in enumerate(self.lines) if each.code.co_filename.endswith(_MODULE_CALLS)
        ]
        return self.lines[: calls[-1]] if calls else ()

    @property
    def is_in_backward(self) -> bool:
        return bool(self.lines) and self.lines[-1].code.co_name == "_engine_run_backward"

    @property
    def is_communicating(self) -> bool:
        """Python's own waits end in a lock's `acquire`, so a native `wait` is that of a send's or receive's work."""
        if not self.lines:
            return False
        code, instruction, _ = self.lines[-1]
        done = (each for each in dis.get_instructions(code) if each.offset <= instruction)
        called = [each.argval for each in done if each.opname in ("LOAD_METHOD", "LOAD_ATTR")]
        return code.co_filename.endswith(_COMMUNICATING) or called[-1:] == ["wait"]


@cache
def _libraries() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return "<frozen", *(f"{folder}/" for folder in folders)
