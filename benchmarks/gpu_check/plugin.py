"""The pytest plugin through which the check's processes report: a line of JSON for each event, written at once."""

import json
import platform
from importlib import metadata

LIBRARIES = ("triton", "lightning", "transformers", "accelerate", "torchao")


def pytest_addoption(parser):
    parser.addoption("--events", help="the file that events are appended to")


def pytest_configure(config):
    config.pluginmanager.register(Reporter(config.getoption("events")))


class Reporter:
    def __init__(self, path):
        self._path = path

    def _write(self, event, **fields):
        with open(self._path, "a", encoding="utf-8") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write("uncollected", node=report.nodeid, outcome=report.outcome, reason=_reason(report))

    def pytest_collection_finish(self, session):
        if not session.config.getoption("collectonly"):
            return
        device, machine = _describe_machine()
        self._write("machine", device=device, facts=machine)
        for item in session.items:
            if _device_of(item) in ("cpu" if device == "cpu" else "cuda", "cuda only"):
                exclusive = item.get_closest_marker("exclusive") is not None
                self._write("case", node=item.nodeid, root=str(session.config.rootpath), exclusive=exclusive)

    def pytest_runtest_logreport(self, report):
        self._write(
            report.when,  # setup, call or teardown
            node=report.nodeid,
            outcome=report.outcome,
            reason=_reason(report),
            seconds=report.duration,
            figures={name: str(value) for name, value in report.user_properties},
        )


def _device_of(item):
    """None for a test that is no case of the check, such as those of the runner."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("device", "cuda only" if item.get_closest_marker("gpu") else None)


def _reason(report):
    if report.passed:
        return ""
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else report.longreprtext.splitlines()[-1].removeprefix("E ")


def _describe_machine():
    import torch

    import mfu_meter
    from tests.card.state import simulated_card

    facts = {
        "mfu_meter": mfu_meter.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    for name in LIBRARIES:
        try:
            facts[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            facts[name] = "not installed"
    if not torch.cuda.is_available():
        return "cpu", {"Card": "none", **facts}
    card = torch.cuda.get_device_properties(0)
    size = f"{card.multi_processor_count} SMs, {card.total_memory / 2**30:.0f} GiB"
    return "simulated" if simulated_card() else "cuda", {
        "Card": f"{card.name}, {size}, compute capability {card.major}.{card.minor}",
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(torch.backends.cudnn.version()),
        **facts,
    }
