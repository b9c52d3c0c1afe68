"""`dashboards`: write the Grafana dashboards, the alert rules and a Compose stack to a folder."""

import argparse
import codecs
import shlex
from pathlib import Path

from mfu_meter.base.files import replace_file
from mfu_meter.base.text import printable
from mfu_meter.cli.arguments import BadInput, typed
from mfu_meter.options import parsers

# In a checkout, its entries are links into grafana/. A wheel holds the files themselves.
_SOURCE = Path(__file__).with_name("files")
_FILES = (
    "compose.yaml",
    "dashboards/fleet.json",
    "dashboards/run.json",
    "kubernetes/podmonitor.yaml",
    "kubernetes/prometheusrule.yaml",
    "prometheus/prometheus.yml",
    "prometheus/rules.yml",
    "provisioning/dashboards/mfu-meter.yaml",
    "provisioning/datasources/prometheus.yaml",
)
_TARGETS = "prometheus/targets"  # where prometheus.yml looks for file_sd targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=typed(parsers.folder), help="it is made if need be")
    parser.add_argument("--force", action="store_true", help="replace files that differ, and lose any edits")


def main(arguments: argparse.Namespace) -> int:
    folder, shipped = arguments.folder, _shipped()
    try:
        present = {name: (folder / name).read_bytes() for name in shipped if (folder / name).exists()}
        differing = [name for name, data in present.items() if _lines(data) != _lines(shipped[name])]
        if differing and not arguments.force:
            raise BadInput(
                f"nothing was written, as {folder} has an edited or older {', '.join(differing)}; "
                "give another folder and compare the two, or pass --force to replace what differs"
            )
        written = [name for name in shipped if name in differing or name not in present]
        (folder / _TARGETS).mkdir(parents=True, exist_ok=True)
        for name in written:
            replace_file(folder / name, shipped[name])
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror} at {error.filename}") from None
    print(printable(f"Wrote to {folder}:" if written else f"{folder} is up to date."))
    for name in written:
        print(f"  {name}{' (replaced)' if name in differing else ''}")
    print(
        printable(
            f"Start the stack with: docker compose -f {shlex.quote(str(folder / 'compose.yaml'))} up -d"
        )
    )
    return 0


def _shipped() -> dict[str, bytes]:
    try:
        return {name: (_SOURCE / name).read_bytes() for name in _FILES}
    except OSError as error:
        raise BadInput(
            f"this installation lacks {error.filename}, as happens when it is made from a checkout without "
            "symbolic links; copy the checkout's grafana/ instead"
        ) from None


def _lines(data: bytes) -> list[bytes]:
    """What an editor or git on Windows does to a file is no edit."""
    return data.removeprefix(codecs.BOM_UTF8).splitlines()
