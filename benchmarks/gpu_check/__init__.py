"""`make gpu-check`: runs tests/gpu and the whole-run benchmark, and writes a page of results."""
