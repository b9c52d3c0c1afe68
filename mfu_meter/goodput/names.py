"""Numbers the runs that would otherwise share a default name, as the folds of one Slurm program would."""

from mfu_meter.hardware.ranks import RankInfo


def numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"


def number_in(run: str, name: str) -> int:
    """Which of the runs of this default name it is, or 0 if none."""
    suffix = run.removeprefix(f"{name}-")
    return 1 if run == name else int(suffix) if suffix != run and suffix.isdecimal() else 0


class TakenNumbers:
    """The highest number that this process has given to a run of its latest default name."""

    def __init__(self) -> None:
        self._latest: tuple[object, int] = (None, 0)

    def highest(self, info: RankInfo) -> int:
        owner, number = self._latest
        return number if owner == _owner(info) else 0

    def take(self, info: RankInfo, run: str) -> None:
        self._latest = _owner(info), max(self.highest(info), number_in(run, info.default_run))


def _owner(info: RankInfo) -> object:
    return info.default_run, info.rank, info.program


taken_numbers = TakenNumbers()
