"""The `mfu-meter` command. A command imports torch only once it runs, and only if it needs to."""

import os
import sys
from collections.abc import Sequence

from mfu_meter import __version__
from mfu_meter.base.text import printable
from mfu_meter.cli import calibrate, compare, dashboards, demo, explain, peaks, plan, report, run, top
from mfu_meter.cli.arguments import BadInput, Parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="mfu-meter", description="MFU and goodput for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"mfu-meter {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (demo, run, top, report, explain, compare, plan, peaks, calibrate, dashboards):
        about = (module.__doc__ or "").partition(": ")[2].strip().rstrip(".")
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=about, description=about)
        module.add_arguments(command)
        command.set_defaults(command=module)
    arguments = None
    try:
        arguments = parser.parse_args(argv)
        if not hasattr(arguments, "command"):
            parser.print_help()
            return 2
        return int(arguments.command.main(arguments))
    except BadInput as error:
        print(f"mfu-meter: {printable(str(error))}", file=sys.stderr)
        return 2
    except (BrokenPipeError, KeyboardInterrupt) as error:
        if arguments is not None and arguments.command is run:
            raise  # it came from the user's script, which must end as it would under plain Python
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        return 130 if isinstance(error, KeyboardInterrupt) else 141  # as shells do: 128 + SIGINT or SIGPIPE
