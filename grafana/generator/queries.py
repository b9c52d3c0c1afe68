"""The PromQL behind the panels. None of it needs the recording rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

PROCESS = "job, instance, run, rank"
RANGE = "$__range"
TRAIN_PHASES = "step|data_wait|stall|other"

Windowed = Callable[[str], str]  # from a window, such as 5m, to a query


def over(part: str, whole: str) -> str:
    """A ratio that is absent, not NaN or infinite, where the whole is zero."""
    return f"{part}\n/ ({whole} > 0)"


def either(*choices: str, on: str = "run") -> str:
    """The first choice that has a value."""
    return f"\nor on ({on})\n".join(f"({choice})" for choice in choices)


def labelled(query: str, label: str, text: str) -> str:
    return f'label_replace({query}, "{label}", "{text}", "", "")'


@dataclass(frozen=True)
class Ranks:
    """The ranks that some label matchers select. Each query gives one value for each group in `by`."""

    matchers: str
    by: str = "run"

    def each(self, by: str) -> Ranks:
        return Ranks(self.matchers, by)

    def series(self, name: str, *matchers: str) -> str:
        return f"mfu_meter_{name}{{{', '.join((self.matchers, *matchers))}}}"

    # Counters. A ratio is of two that move at the same moment, so it is right however few steps a window holds.

    def rate(self, name: str, window: str, *matchers: str) -> str:
        return f"sum by ({self.by}) (rate({self.series(name, *matchers)}[{window}]))"

    def ratio(self, part: str, whole: str, window: str) -> str:
        return over(self.rate(part, window), self.rate(whole, window))

    def mfu(self, window: str) -> str:
        return self.ratio("timed_ideal_seconds_total", "timed_seconds_total", window)

    def bf16_mfu(self, window: str) -> str:
        return self.ratio("timed_bf16_ideal_seconds_total", "timed_seconds_total", window)

    def compute_mfu(self, window: str) -> str:
        return self.ratio("timed_ideal_seconds_total", "timed_step_seconds_total", window)

    def hfu(self, window: str) -> str:
        recomputed = self.ratio("timed_recomputed_flops_total", "timed_flops_total", window)
        return f"{self.mfu(window)}\n* (1 + {recomputed})"

    def bounded_mfu(self, window: str) -> str:
        """Of the same steps and ranks as the ceiling."""
        return self.ratio("bounded_ideal_seconds_total", "bounded_seconds_total", window)

    def ceiling_mfu(self, window: str) -> str:
        return self.ratio("bounded_ideal_seconds_total", "bounded_floor_seconds_total", window)

    def mbu(self, window: str) -> str:
        return self.ratio("bounded_streaming_seconds_total", "bounded_seconds_total", window)

    def train_seconds(self, window: str) -> str:
        return self.rate("phase_seconds_total", window, f'phase=~"{TRAIN_PHASES}"')

    def flops_per_second(self, window: str) -> str:
        """Of one device. A rank with no peak has no timed series, so all its steps are taken."""
        timed = self.ratio("timed_flops_total", "timed_seconds_total", window)
        every = over(self.rate("model_flops_total", window), self.train_seconds(window))
        return either(timed, every, on=self.by)

    def tokens_per_second(self, window: str, tokens: str = "tokens_total") -> str:
        """Of each rank. Tokens per FLOP times FLOP/s, as no series holds the tokens of timed steps alone."""
        rank = self.each("run, rank")
        tokens_per_flop = rank.ratio(tokens, "model_flops_total", window)
        timed = f"{tokens_per_flop}\n* {rank.ratio('timed_flops_total', 'timed_seconds_total', window)}"
        every = over(rank.rate(tokens, window), rank.train_seconds(window))
        return either(timed, every, on=rank.by)

    def step_seconds(self, window: str) -> str:
        return self.ratio("step_duration_seconds_sum", "step_duration_seconds_count", window)

    def part_seconds(self, part: str, window: str) -> str:
        seconds = self.rate("step_part_seconds_total", window, f'part="{part}"')
        return over(seconds, self.rate("split_steps_total", window))

    def seconds_per_step(self, phases: str, window: str) -> str:
        return over(
            self.rate("phase_seconds_total", window, f'phase=~"{phases}"'), self.rate("steps_total", window)
        )

    def of_kinds(self, name: str, window: str, *matchers: str) -> str:
        """A counter over the time of its kinds, on the ranks that export it."""
        part = f"rate({self.series(name, *matchers)}[{window}])"
        seconds = f"rate({self.series('kind_seconds_total', *matchers)}[{window}])"
        return over(f"sum by ({self.by}) ({part})", f"sum by ({self.by}) ({seconds} and {part})")

    def of_all_devices(self, by_rank: str) -> str:
        """The sum of a speed that is given by run and rank."""
        return f"sum by ({self.by}, over) (({by_rank})\nand on (run, rank) ({self.current()}))"

    def smoothed(self, query: Windowed) -> str:
        """For a chart. Grafana's window is often too short to hold a slow step, so those get ten minutes."""
        slow = f"{self.each('run').seconds_per_step('step|data_wait|other', '10m')} > 10"
        return either(f"({query('10m')})\nand on (run) ({slow})", query("$__rate_interval"))

    def lately(self, query: Windowed) -> str:
        """For a stat. The label `over` says which stretch of time the value is for."""
        recent = f"({query('5m')})\nand on (run) {self.live()}\nunless on (run) {self.has_long_rounds()}"
        return either(
            labelled(recent, "over", "last 5 min"), labelled(query(RANGE), "over", "selected range")
        )

    def has_long_rounds(self) -> str:
        """Under five rollouts, or five generations, in five minutes. Those minutes are then no fair sample."""
        rollouts, steps = (
            f"max by (run) (increase({self.series(name)}[5m])) < 5"
            for name in ("rollouts_total", "steps_total")
        )
        return f"({rollouts} or {steps} and on (run) {self.series('kind_seconds_total')})"

    # Gauges. They are read from the latest attempt's processes, also after those have gone.

    def last(self, name: str, *matchers: str) -> str:
        return f"last_over_time({self.series(name, *matchers)}[{RANGE}])"

    def current(self) -> str:
        """The processes that have stepped since the run's newest process began.

        That leaves out what an earlier attempt left on a gateway or under another `instance`, and a process
        that has had no step. A process was alive for at least its startup and step time before its last step.
        """
        last_step = self.last("last_step_timestamp_seconds")
        lived = self.last("phase_seconds_total", 'phase=~"startup|step"')
        return f"{last_step}\n>= on (run) group_left () max by (run) ({last_step} - sum without (phase) ({lived}))"

    def latest(self, name: str, *matchers: str) -> str:
        return f"{self.last(name, *matchers)}\nand on ({PROCESS}) ({self.current()})"

    def extreme(self, which: str, name: str) -> str:
        return f"{which} by ({self.by}) ({self.latest(name)})"

    def total(self, name: str) -> str:
        """The sum of the ranks' shares. A rank that is both scraped and pushed counts once."""
        return f"sum by ({self.by}) (max by (run, rank, outcome) ({self.latest(name)}))"

    def wasted(self, name: str) -> str:
        """The worst rank's waste, times the ranks. The others spent that time waiting inside their steps."""
        worst = self.latest(name, 'outcome="wasted"')
        return f"max by ({self.by}) ({worst})\n* {self.devices()}"

    def devices(self) -> str:
        return f"count by ({self.by}) (group by (run, rank) ({self.current()}))"

    def info(self) -> str:
        """One series for each rank, with the labels that it had last. Before a first step some are empty."""
        info = self.series("info")
        seen = f"timestamp({info}) or max_over_time(timestamp({info})[{RANGE}:$__interval]) or {self.last('info')}"
        return f"topk by (run, rank) (1, ({seen})\nand on ({PROCESS}) ({self.current()}))"

    # States.

    def live(self) -> str:
        """A live process's device time always grows. What a dead one has pushed stays, but stands still."""
        grows = f"changes({self.series('run_device_seconds')}[3m]) > 0"
        return f"({self.series('finished')} == 0 and ignoring (outcome) {grows})"

    def training(self) -> str:
        """Live, and past its first step."""
        return f"({self.live()} and {self.series('steps_total')} > 0)"

    def step_age(self) -> str:
        return f"(time() - max by ({self.by}) ({self.last('last_step_timestamp_seconds')}))"

    def is_holding(self, window: str) -> str:
        """Passes have ended that are in no phase yet, since they may be a rollout or evaluation."""
        return f"group by (run) (changes({self.series('held_seconds')}[{window}]) > 0)"

    def state(self) -> str:
        """1 for each run that has had a step, with the first state that applies as its label `status`."""
        last_step, hung = self.last("last_step_timestamp_seconds"), self.series("status", 'status="hung"')
        closed = self.last("end_timestamp_seconds", 'status=~"stopped|ended"')
        choices = either(
            labelled(f"({self.latest('finished')}) == 1", "status", "finished"),
            labelled(f"{self.live()} unless ignoring (status) {hung}", "status", "running"),
            labelled(self.live(), "status", "stalled"),
            f"{closed}\n>= on (run) group_left () max by (run) ({last_step})",
            labelled(self._would_show_its_end(), "status", "gone"),
            labelled(last_step, "status", "ended"),
        )
        return f"group by (run, status) (\n{choices}\n)"

    def _would_show_its_end(self) -> str:
        """It pushes, or is scraped often enough, or has left a target behind. The rules reason in the same way."""
        seconds, wait = f"{self.series('run_device_seconds')}[{RANGE}]", self.last("exit_wait_seconds")
        is_often = f"min without (outcome) ((idelta({seconds}) > 0) / irate({seconds})) <= 0.9 * {wait}"
        is_down = "(up == 0 and max_over_time(up[4m]) == 0)"
        left_behind = f"{self.last('discovery_only')} and on (job, instance) {is_down}"
        return f"{self.last('finished')} unless {wait}\nor {is_often}\nor {left_behind}"
