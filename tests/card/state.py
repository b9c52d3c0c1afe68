"""What the simulated card has seen, and its settings. For a process that runs on it."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_double, c_int, c_long
from functools import cache

from tests.card.build import DRIVER, VARIABLE

SM_HERTZ = 1.98e9  # the cycles of `torch.cuda._sleep` in a second, as on a real H100 under a light load


class State(ctypes.Structure):
    """The struct of this name in card.h, which explains each field."""

    _fields_ = (
        ("is_driven", c_bool),
        ("now", c_double),
        ("clock_rate", c_double),
        ("kernel_seconds", c_double),
        ("queue_depth", c_long),
        ("error", c_int),
        ("cublas_flops", c_double),
        ("synchronisations", c_long),
        ("graphs_captured", c_long),
        ("events_made", c_long),
        ("events_alive", c_long),
        ("event_calls", c_long),
    )

    def take_kernels(self):
        """The names of those that were launched since the last call. The first call starts the log."""
        return _library().card_take_kernels().decode().splitlines()

    def take_complaints(self):
        """The calls since the last time that CUDA forbids, or that the card lacks."""
        return _library().card_take_complaints().decode().splitlines()

    def reset(self):
        _library().card_reset()


def simulated_card():
    """Its state, or None in a process that is not on it."""
    return State.in_dll(_library(), "card_state") if VARIABLE in os.environ else None


@cache
def _library():
    library = ctypes.CDLL(DRIVER)
    library.card_take_kernels.restype = library.card_take_complaints.restype = c_char_p
    return library
