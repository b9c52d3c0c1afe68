"""Finds the steps of a loop that does not say where they are, for `attach`."""
