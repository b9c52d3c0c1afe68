"""How a run is doing, or how it ended. docs/report.md explains each."""

RUNNING = "running"
HUNG = "hung"
SILENT = "silent"  # which only a reader of its files can tell
FINISHED = "finished"
STOPPED = "stopped"
ENDED = "ended"
FAILED = "failed"
