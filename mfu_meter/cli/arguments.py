"""What the commands share in reading their arguments. Bad input is one line and exit status 2."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mfu_meter.base.text import printable
from mfu_meter.base.typed_text import unquoted
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.hardware import table
from mfu_meter.options import FLAGS, read_options
from mfu_meter.report.job import Job
from mfu_meter.run_dir.folder import Folder
from mfu_meter.snapshot import Details

Value = TypeVar("Value")


class BadInput(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")


def typed(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    def convert(text: str) -> Value:
        try:
            return parse(unquoted(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None

    return convert


def add_meter_flags(parser: argparse.ArgumentParser) -> None:
    for name, flag in FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=flag.metavar, help=flag.help)


def meter_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, by option name, once they and the environment have been checked."""
    given = {name: text for name in FLAGS if (text := getattr(arguments, name)) is not None}
    try:
        read_options(given)
    except ValueError as error:
        name, _, rest = str(error).partition("=")
        raise BadInput(f"--{name.replace('_', '-')} {rest}" if name in given else str(error)) from None
    return given


def one_card(name: str) -> table.Card:
    try:
        return table.one_card(name)
    except ValueError as error:
        raise BadInput(str(error)) from None


def read_job(text: str) -> Job:
    """From a run's folder, or the latest run under a Trainer's. Files that are left out are named on stderr."""
    folder = _find_folder(text)
    try:
        files = folder.read_ranks()
    except OSError as error:
        raise BadInput(f"{text} cannot be read: {error.strerror}") from None
    if not files.ranks and files.left_out and all(file.kind == "inconsistent" for file in files.left_out):
        raise BadInput("; ".join(f"{folder.path / file.file} {file.reason}" for file in files.left_out))
    for file in files.left_out:
        line = f"mfu-meter: {folder.path / file.file} {file.reason}, so it is left out"
        print(printable(line), file=sys.stderr)
    ranks = files.ranks or [_from_ledger(folder, has_rank_files=bool(files.left_out))]
    return Job(ranks, files.left_out, files.stale)


def _find_folder(text: str) -> Folder:
    try:
        path = Path(text).expanduser()
        path = path.parent if path.name == "ledger.json" else path
        if not text.strip() or not path.is_dir():
            raise BadInput(f"{text!r} is not a folder; give the run's run_dir")
        if not (path / "ledger.json").exists() and not (path / "ranks").is_dir():
            ledgers = [*path.glob("*/ledger.json"), *path.glob("mfu_runs/*/ledger.json")]
            path = max(ledgers, key=lambda ledger: ledger.stat().st_mtime).parent if ledgers else path
        return Folder(path)
    except (OSError, RuntimeError) as error:  # RuntimeError is for a `~user` that does not exist
        raise BadInput(f"{text} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _from_ledger(folder: Folder, *, has_rank_files: bool) -> Details:
    try:
        ledger = folder.read_ledger()
    except Unreadable as reason:
        raise BadInput(f"{folder.ledger_path} {reason}") from None
    except OSError as error:
        raise BadInput(f"{folder.ledger_path} cannot be read: {error.strerror}") from None
    if ledger is None and has_rank_files:
        raise BadInput(f"{folder.path} has no ledger, and no rank file that can be used")
    if ledger is None:
        raise BadInput(f"{folder.path} holds no run; give the folder that was the meter's run_dir")
    details = Details(ledger.run, totals=ledger.totals, history=ledger.history, taken_at=ledger.saved_at)
    return replace(
        details,
        earlier_hang=ledger.hang,
        closed=ledger.finished or bool(ledger.ending),
        finished=ledger.finished,
        ending=ledger.ending,
    )
