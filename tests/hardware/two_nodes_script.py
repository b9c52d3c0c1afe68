"""The one rank of a node. The first time, rank 1 dies four steps after a checkpoint, and rank 0 waits to be stopped."""

import json
import os
import sys
import time
from pathlib import Path

from torch import distributed

from mfu_meter import Meter

rank, checkpoint = int(os.environ["RANK"]), Path("checkpoint.json")
is_restart = checkpoint.exists()
# Gloo itself would find the last attempt's addresses in a store that has outlived it.
store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if is_restart and rank == 0:
    for key in store.list_keys():
        if "/cpu/" in key:
            store.delete_key(key)
    store.set("cleared", "1")
if is_restart:
    store.wait(["cleared"])
distributed.init_process_group("gloo")
distributed.barrier()


def steps(meter, count):
    for _ in range(count):
        with meter.step(flops=1e6):
            time.sleep(0.05)
        distributed.barrier()


with Meter(run_dir=sys.argv[1].format(rank=rank), peak_flops=1e9) as meter:
    if is_restart:
        meter.load_state_dict(json.loads(checkpoint.read_text()))
    steps(meter, 4)
    if not is_restart:
        if rank == 0:
            checkpoint.write_text(json.dumps(meter.state_dict()))
        steps(meter, 4)
        time.sleep(2)  # for the ledger to be written
        os._exit(1) if rank else time.sleep(300)
    distributed.barrier()
snapshot = meter.snapshot()
facts = [meter._core.details().launch, snapshot.run, snapshot.restarts, snapshot.seconds["lost"]]
Path(f"{rank}.json").write_text(json.dumps([os.environ["TORCHELASTIC_RESTART_COUNT"], facts]))
distributed.destroy_process_group()
