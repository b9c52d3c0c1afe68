"""Meters a script that does not know of the meter, for `mfu-meter run`."""
