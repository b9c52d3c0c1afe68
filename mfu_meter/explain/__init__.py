"""Why MFU is what it is: time by module, and what a profiler's trace shows."""
