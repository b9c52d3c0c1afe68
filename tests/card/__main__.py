"""Runs Python on the simulated card, with the arguments that Python takes.

python -m tests.card train.py
python -m tests.card -m mfu_meter run train.py
python -m tests.card --if-possible -m pytest     # where there can be no card, it runs without one
"""

import os
import sys

from tests.card import build

is_optional, reason = sys.argv[1:2] == ["--if-possible"], build.why_unavailable()
if reason:
    print(f"There is no simulated card: {reason}.", file=sys.stderr, flush=True)
    if not is_optional:
        sys.exit(1)
environment = {**os.environ, **({} if reason else build.environment())}
os.execve(sys.executable, [sys.executable, *sys.argv[1 + is_optional :]], environment)
