"""From a framework's loop to the calls of a `Core`."""

from mfu_meter.adapters.start_time import StartTime as Birth  # the name that the first release's pickles hold

__all__ = ["Birth"]
