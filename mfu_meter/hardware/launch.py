"""The id of a launch, which is one start of a job. Its ranks arrive at it with no collective, and none waits."""

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import distributed

from mfu_meter.base.background import within
from mfu_meter.base.files import digest
from mfu_meter.hardware import launcher
from mfu_meter.torch_glue import private

Result = TypeVar("Result")

_STORE_SECONDS = 10  # a live store answers at once; torch's own timeout for a dead one is many minutes
_meters_of_group: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def new_launch() -> str:
    return secrets.token_hex(8)


def next_key() -> str:
    """Where the group's store holds the launch of this process's next meter. Each fold or trial has its own."""
    group = distributed.group.WORLD or distributed  # a stand-in for torch's group may have no object
    count = _meters_of_group[group] = _meters_of_group.get(group, 0) + 1
    return f"mfu_meter/{distributed.get_world_size()}/{count}"


def join(key: str, rank: int) -> str | None:
    """The first rank to ask makes up the id. None if the store does not answer.

    torchrun's store outlives the workers, and its nodes each keep a restart count of their own. So a rank signs
    the launch that it joins, and one that finds its signature there already knows that launch to be over.
    """

    def ask(store: Any) -> str:
        launch = _set_if(store, key, "", new_launch())
        if not _sign(store, launch, rank):
            launch = _set_if(store, key, launch, new_launch())
            _sign(store, launch, rank)
        return launch

    return _with_store(ask)


def rejoin(key: str, rank: int, joined: str) -> str:
    """A rank that died before it could sign joins the old launch again, unless another has replaced it by then."""

    def ask(store: Any) -> str:
        launch = _set_if(store, key, "", joined)
        if launch != joined:
            _sign(store, launch, rank)
        return launch

    return _with_store(ask) or joined


def offer(launch: str, topic: str, text: str) -> str:
    """What the first rank to offer a text on this topic has offered."""
    return _with_store(lambda store: _set_if(store, f"mfu_meter/{launch}/{topic}", "", text)) or text


def offered(launch: str, topic: str) -> str | None:
    key = f"mfu_meter/{launch}/{topic}"
    return _with_store(lambda store: store.get(key).decode() if store.check([key]) else None)


class BusyCount:
    """How often ranks have said in the store that they are busy outside their steps. No method waits for it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._count: int | None = None  # at the latest exchange, if this rank was not busy itself
        self._has_risen = False

    def exchange(self, launch: str, *, is_busy: bool) -> None:
        def add() -> None:
            with suppress(Exception):  # the group may have been destroyed, or its store's host have died
                count = int(private.default_store().add(f"mfu_meter/{launch}/busy", int(is_busy)))
                self._has_risen = not is_busy and self._count not in (None, count)
                self._count = None if is_busy else count

        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=add, name="mfu_meter", daemon=True)
            with suppress(RuntimeError):  # the process is exiting, or has no thread to spare
                self._thread.start()

    def has_another_been_busy(self) -> bool:
        """Since this was last asked."""
        has_risen, self._has_risen = self._has_risen, False
        return has_risen


def from_environment() -> str:
    """A hash of what the launcher tells all ranks alike, for when there is no store. A restart may repeat it."""
    names = "SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT TORCHELASTIC_RUN_ID MASTER_ADDR MASTER_PORT"
    facts = [os.environ.get(name) for name in names.split()]
    if launcher.is_under_torchrun() and launcher.number("LOCAL_WORLD_SIZE") == launcher.number("WORLD_SIZE"):
        facts += [
            str(os.getppid()),
            os.environ.get("TORCHELASTIC_RESTART_COUNT"),
        ]  # one agent started them all
    return digest(repr(facts), 16)


def _with_store(ask: Callable[[Any], Result]) -> Result | None:
    return within(_STORE_SECONDS, lambda: ask(private.default_store())) if has_group() else None


def _set_if(store: Any, key: str, expected: str, text: str) -> str:
    """What the key then holds. An empty `expected` stands for no key."""
    return str(store.compare_set(key, expected, text).decode())


def _sign(store: Any, launch: str, rank: int) -> bool:
    """False if the rank had signed before."""
    return bool(store.add(f"mfu_meter/{launch}/{rank}", 1) == 1)
