"""Errors, threads, files, text and numbers. Nothing here imports torch."""
