"""Devices, ranks, precisions and peaks."""
