"""Books a rollout's calls, and the waits between them. Those whose purpose is not yet known are held until it is."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from mfu_meter.base.work import Traffic
from mfu_meter.timing.booking import Booking
from mfu_meter.timing.marks import CallBegan, Generated, Purpose, Verdict
from mfu_meter.timing.phases import EVAL, OTHER, STALL, STEP
from mfu_meter.timing.stalls import WaitBaseline
from mfu_meter.timing.step import FORWARD_ONLY, ROLLOUT_WAIT, Step, as_prefill

_REMEMBERED_VERDICTS = 64  # for tokens that are counted after their rollout's verdict


@dataclass(slots=True)
class Held:
    # By record and whether it was timed: how many calls, and their seconds.
    calls: dict[tuple[Step, bool], tuple[int, float]] = field(default_factory=dict)
    seconds: float = 0  # of the calls and the waits
    wait_seconds: float = 0
    longest_wait: float = 0
    last_wait: float = 0  # after the last call
    rollouts: int = 0  # that have ended; a fetch ends one
    generated: list[Generated] = field(default_factory=list)

    def add(self, call: Step, seconds: float, is_timed: bool, times: int = 1) -> None:
        earlier, taken = self.calls.get((call, is_timed), (0, 0))
        self.calls[call, is_timed] = earlier + times, taken + times * seconds
        self.seconds += times * seconds


class CallBooking:
    """The timeline tells it of each call and wait as that ends."""

    def __init__(self, booking: Booking) -> None:
        self.holding: Held | None = None  # the open rollout's
        self._booking = booking
        self._held: dict[int, Held] = defaultdict(Held)
        self._were_rollouts: dict[int, bool] = {}
        self._waits = WaitBaseline()
        self._wait = Step(kind=ROLLOUT_WAIT, is_step=False)
        # The last call, if the next may show that it was a prefill: its booked seconds, its time, the time before.
        self._last_pass: tuple[Step, float, float | None, float] | None = None
        self._outermost: CallBegan | None = None
        self._outermost_seconds = 0.0

    @property
    def held_seconds(self) -> float:
        return sum(each.seconds for each in self._held.values())

    def hold(self, number: int) -> None:
        self.holding, self._last_pass = self._held[number], None

    def settle(self, verdict: Verdict) -> Held | None:
        """Returns what was held, if that belongs to a step, for the timeline to book."""
        self._were_rollouts[verdict.number] = verdict.purpose is Purpose.ROLLOUT
        if len(self._were_rollouts) > _REMEMBERED_VERDICTS:
            del self._were_rollouts[next(iter(self._were_rollouts))]
        held, seconds = self._held.pop(verdict.number, None), self._booking.seconds
        if held is self.holding:
            self.holding = self._last_pass = None
        if held is None or verdict.purpose is Purpose.STEP:
            return held
        if verdict.purpose is Purpose.EVAL:
            idle = 0 if verdict.goes_on else held.last_wait
            seconds[EVAL] += held.seconds - idle
            seconds[OTHER] += idle
        else:
            self._book_rollout(held)
        return None

    def follow(self, step: Step) -> None:
        """Waits are held against the peak of the work around them, and are as unknown as that is."""
        wait = self._wait
        if wait.flops is None or (wait.peak_flops is None and step.peak_flops is not None):
            has_floor = step.traffic is not None and step.traffic.floor_seconds
            self._wait = replace(
                wait,
                flops=None if step.flops is None else 0,
                peak_flops=step.peak_flops,
                bf16_peak_flops=step.bf16_peak_flops,
                traffic=Traffic() if has_floor else None,
            )

    def add_wait(self, seconds: float, before: float, *, ends_rollout: bool) -> None:
        if held := self.holding:
            held.seconds, held.wait_seconds = held.seconds + seconds, held.wait_seconds + seconds
            held.longest_wait, held.last_wait = max(held.longest_wait, seconds), seconds * ends_rollout
            held.rollouts += ends_rollout
            return
        stalled, booking = self._waits.add(seconds, ends_rollout=ends_rollout), self._booking
        booking.is_mixed = True
        booking.seconds[STEP] += seconds - stalled
        booking.seconds[STALL] += stalled
        booking.totals.add(self._wait, seconds - stalled, seconds, before, times=int(ends_rollout))

    def add_gap(self, gap: Step, seconds: float) -> None:
        """Work that followed a call. In a rollout its time is the wait's, and `seconds` is 0."""
        if self.holding:
            self.holding.add(gap, seconds, True)
        else:
            self._booking.seconds[STEP] += seconds
            self._booking.totals.add(gap, seconds, seconds, 0)

    def begin_call(self, began: CallBegan) -> None:
        if began.is_step:
            self._outermost, self._outermost_seconds = began, 0.0
        if began.follows_prompt and self._last_pass is not None:
            (call, booked, seconds, before), self._last_pass = self._last_pass, None
            prefill, totals = as_prefill(call), self._booking.totals
            if self.holding:
                self.holding.add(call, booked, seconds is not None, times=-1)
                self.holding.add(prefill, booked, seconds is not None)
            else:
                totals.add(call, -booked, seconds and -seconds, -before, times=-1)
                totals.add(prefill, booked, seconds, before)
                self._booking.owe_as(call, prefill)

    def add_call(
        self, call: Step, seconds: float, before: float, untimed: str | None, *, is_last: bool
    ) -> None:
        """`untimed` is None, or the phase for a call's excess. `is_last` says that the outermost call ends too."""
        booking, booked = self._booking, seconds
        if self.holding:
            self.holding.add(call, seconds, untimed is None)
        else:
            booking.is_mixed, earlier = True, booking.seconds[STEP]
            booking.add(call, seconds, before, untimed)
            booked = booking.seconds[STEP] - earlier
        self._last_pass = (
            (call, booked, None if untimed else seconds, before) if call.kind == FORWARD_ONLY else None
        )
        self._outermost_seconds += seconds
        if is_last and (began := self._outermost) is not None:
            totals, self._outermost = booking.totals, None
            totals.outermost_calls.add_steps(1, int(untimed is None), began.samples, began.tokens)
            totals.add_duration(self._outermost_seconds)

    def abandon_call(self) -> None:
        self._outermost = self._last_pass = None

    def add_generated(self, generated: Generated) -> None:
        if generated.held in self._held:
            self._held[generated.held].generated.append(generated)
        elif generated.held is None or self._were_rollouts.get(generated.held):
            self._booking.totals.add_generated(generated)

    def _book_rollout(self, held: Held) -> None:
        booking = self._booking
        booking.is_mixed = True
        for (call, is_timed), (times, seconds) in held.calls.items():
            if is_timed and times:
                booking.seconds[STEP] += seconds
                booking.totals.add(call, seconds, seconds, 0, times)
            for _ in range(0 if is_timed else times):
                booking.add(call, seconds / times, 0, STALL)
        booking.seconds[STEP] += held.wait_seconds
        booking.totals.add(self._wait, held.wait_seconds, held.wait_seconds, 0, times=held.rollouts)
        self._waits.add(held.longest_wait, ends_rollout=held.rollouts > 0)
        for generated in held.generated:
            booking.totals.add_generated(generated)
