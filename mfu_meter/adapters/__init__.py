"""From a framework's loop to the calls of a `Core`."""
