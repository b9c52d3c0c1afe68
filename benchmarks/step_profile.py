"""Where a steady step's cost goes, in Python instructions. Unlike a time, that count is the same on a busy machine.

python -m benchmarks.step_profile
"""

import sys
from collections import Counter
from pathlib import Path

import mfu_meter
from benchmarks.step_cost import LOOPS, prepare

WARM_UP, STEPS = 400, 21
PACKAGE = str(Path(mfu_meter.__file__).parent)


class Profile:
    """It stands in for a loop's turns, and counts each step's instructions by function."""

    def __init__(self):
        self.number, self.steps = 0, []

    def step(self):
        self.number += 1
        sys.settrace(None)
        if WARM_UP <= self.number < WARM_UP + STEPS:
            self.steps.append(Counter())
            sys.settrace(self.trace)

    def trace(self, frame, event, argument):
        frame.f_trace_opcodes, code = True, frame.f_code
        if event == "opcode":
            is_ours = code.co_filename.startswith(PACKAGE)
            self.steps[-1][f"{Path(code.co_filename).stem}.{code.co_name}" if is_ours else None] += 1
        return self.trace


def middle_step(loop):
    loop(profile := Profile(), WARM_UP + STEPS + 1)
    return sorted(profile.steps, key=Counter.total)[STEPS // 2]


def main():
    prepare()
    for loops in LOOPS.values():
        (_, plain), *others = (each for each in loops.items() if each[0] not in ("control", "mfu-meter run"))
        base = middle_step(plain).total()
        for name, loop in others:
            counts = middle_step(loop)
            print(f"{name}: {counts.total() - base} more than {base}")
            counts["other libraries"] = counts.pop(None) - base
            print(
                "   ",
                ", ".join(f"{function} {count}" for function, count in counts.most_common()),
                flush=True,
            )


if __name__ == "__main__":
    main()
