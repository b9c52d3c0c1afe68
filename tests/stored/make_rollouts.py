"""How rollouts/v1 was made. It runs on commit 6bce968 alone, and uses that checkout's test helpers:

    cd "$(mktemp -d)" && PYTHONPATH=RELEASE python CHECKOUT/tests/stored/make_rollouts.py

Each of four rounds is a rollout of 2 s and a step of 1 s. The state is taken after three, and then the run fails.
"""

import json
from pathlib import Path
from unittest import mock

import torch

from mfu_meter import Meter
from mfu_meter.timing import clocks
from tests.support.lin import LIN, Loop, rows
from tests.support.time import FakeTime

if __name__ == "__main__":
    loop = Loop(clock := FakeTime())
    with (
        mock.patch.object(clocks, "system_time", clock.as_time),
        mock.patch("socket.gethostname", return_value="host"),
    ):
        options = {"port": None, "summary": False, "peak_flops": 10 * LIN, "memory_bandwidth": 1e9}
        meter = Meter(loop.model, run="rollouts", run_dir="run", **options)
        for number in range(4):
            with meter.rollout(), torch.no_grad():
                for _ in range(4):
                    loop.model(rows())
                    clock.sleep(0.5)
            loop.steps(meter, 1)
            if number == 2:
                with meter.phase("checkpoint"):
                    Path("state.json").write_text(json.dumps(meter.state_dict()))
        meter.close(failed=True)
