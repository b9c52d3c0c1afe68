"""From a framework's loop to the calls of a `Core`."""

from mfu_meter.adapters.start_time import StartTime as Birth  # the name that pickles of version 0.1.0 hold

__all__ = ["Birth"]
