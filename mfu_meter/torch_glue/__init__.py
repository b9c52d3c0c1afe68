"""Torch's private names, the patches on it, and the events that those give."""
