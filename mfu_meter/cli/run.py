"""`run`: meter a training script that nobody edits."""

import argparse
import os
import runpy
import sys
import time
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from mfu_meter.cli.arguments import BadInput, add_meter_flags, meter_flags
from mfu_meter.options import ENV_PREFIX, parse_option, read_options
from mfu_meter.script.instrument import Instrumenter

_replaced: list[ModuleType] = []  # keeps our own `__main__` alive, since its code is still running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or the script's own flags could be taken for shortened ones of these
    add_meter_flags(parser)
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="and its arguments")


def main(arguments: argparse.Namespace) -> int:
    """The script runs in this process, so its signals, streams and exit status are its own."""
    command = arguments.script[arguments.script[:1] == ["--"] :]
    if not command:
        raise BadInput("run needs a script, as in: mfu-meter run train.py --lr 3e-4")
    # Through the environment, the flags also reach the script's own meter and the processes that it starts.
    for name, text in meter_flags(arguments).items():
        # A folder is passed on as an absolute path, because the script may change directory.
        folder = parse_option(name, text, name) if name.endswith("_dir") else None
        os.environ[ENV_PREFIX + name.upper()] = str(folder or text)
    script, sys.argv = command[0], command
    sys.path[0] = os.getcwd() if arguments.is_module else str(Path(script).resolve().parent)
    if not (_is_importable(script) if arguments.is_module else Path(script).is_file()):
        raise BadInput(
            f"there is no {'module' if arguments.is_module else 'file'} {script}; give a Python script"
        )
    options = read_options({})
    # `runpy` would take the script's module away again, before exit handlers that pickle its classes have run.
    _replaced.append(sys.modules["__main__"])
    module = sys.modules["__main__"] = ModuleType("__main__")
    with Instrumenter(options, time.time()):
        if arguments.is_module:
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # noqa: SLF001
        else:
            path = os.path.abspath(script)
            vars(module).update(__file__=path, __loader__=SourceFileLoader("__main__", path), __cached__=None)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return 0


def _is_importable(module: str) -> bool:
    try:
        return find_spec(module.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return False
