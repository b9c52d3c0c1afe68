"""Finds and reads the runs under a folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mfu_meter.base.text import printable
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.cli.arguments import BadInput, read_job
from mfu_meter.report.runs import Listed
from mfu_meter.run_dir.folder import Folder

# Hydra and Lightning together need seven: multirun/DATE/TIME/0/lightning_logs/mfu_runs/NAME.
_DEEPEST = 8


def runs_under(text: str, *, even_of_a_run: bool) -> list[Listed]:
    """Those that cannot be read are named on stderr, if any can. A run's own folder has none unless asked."""
    try:
        root = Path(text).expanduser()
    except RuntimeError:  # a `~user` that does not exist, which `read_job` explains
        return []
    if not text.strip() or (_holds_a_run(root) and not even_of_a_run):
        return []
    listed, failures = [], []
    for path in filter(_holds_a_run, _folders(root)):
        try:
            listed.append(Listed(path.relative_to(root).as_posix(), read_job(str(path)), _run_id(path)))
        except BadInput as error:
            failures.append(error)
    for failure in failures if listed else ():
        print(printable(f"mfu-meter: {failure}, so that run is left out"), file=sys.stderr)
    return listed


def _folders(root: Path) -> Iterator[Path]:
    """Level by level, and each once however many links lead to it. Hidden ones are passed over."""
    seen, level = set(), [root]
    for _ in range(_DEEPEST + 1):
        below: list[Path] = []
        for path in sorted(level, key=lambda path: (os.path.islink(path), path)):
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            yield path
            # A link to a run is followed, but not one to a data set or to the folder above.
            if path is root or not os.path.islink(path) or _leads_to_runs(path):
                with suppress(OSError), os.scandir(path) as entries:
                    below += [Path(each) for each in entries if _is_folder(each)]
        level = below


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # such as a link to itself
        return not entry.name.startswith(".") and entry.is_dir()
    return False


def _leads_to_runs(link: Path) -> bool:
    return link.name == "mfu_runs" or os.path.isdir(link / "mfu_runs")


def _holds_a_run(path: Path) -> bool:
    return os.path.exists(path / "ledger.json") or os.path.isdir(path / "ranks")


def _run_id(path: Path) -> str | None:
    with suppress(Unreadable, OSError):
        ledger = Folder(path).read_ledger()
        return ledger.run_id if ledger else None
    return None
