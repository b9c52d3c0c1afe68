"""A run's folder, and the thread that writes it."""
