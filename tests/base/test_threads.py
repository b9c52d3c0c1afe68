import gc
import sys
import threading

import pytest

from mfu_meter.base.threads import frames_by_thread
from tests.support.programs import run_python

# Freeing a `threading.local` takes the lock that `sys._current_frames()` holds. Here each collection frees one.
OPENS_A_METER = """
import faulthandler, gc, threading
from mfu_meter import Meter

def litter(*told):
    garbage = [threading.local()]
    garbage.append(garbage)

for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
faulthandler.dump_traceback_later(120, exit=True)
gc.freeze()
gc.callbacks.append(litter)
gc.set_threshold(5)
Meter().close()
print(gc.isenabled())
"""


def test_a_collection_as_a_meter_opens_does_not_hang_the_process():
    assert run_python("-c", OPENS_A_METER).stdout == "True\n"


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_is_left_as_it_was(switch):
    switch()
    try:
        caller = frames_by_thread()[threading.get_ident()].f_back
        assert caller is sys._getframe() and gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
