"""When this process last saved a checkpoint."""

from collections.abc import Callable


class CheckpointTimes:
    """Asking for the meter's state counts as a save, since many loops show no other sign of one.

    If a save then fails before the next step, the time goes back to what it was.
    """

    def __init__(self) -> None:
        self.last_at: float | None = None
        self.when_saved: Callable[[], None] = lambda: None
        self._before_state: float | None = None  # `last_at` as it was before the state was taken
        self._state_step: int | None = None  # after which the state was taken, while no save has followed

    def state_taken(self, now: float, step: int) -> None:
        if self._state_step != step:
            self._before_state = self.last_at
        self.last_at, self._state_step = now, step

    def awaits_save(self, step: int) -> bool:
        return self._state_step == step

    def saved(self, now: float) -> None:
        self.last_at, self._state_step = now, None
        self.when_saved()

    def failed(self, step: int) -> None:
        if self.awaits_save(step):
            self.last_at, self._state_step = self._before_state, None
