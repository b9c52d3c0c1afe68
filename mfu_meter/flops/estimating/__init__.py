"""Decides which steps to count, and says what the others cost."""
