"""Says what each call of a model costs in a rollout or in inference. A few are counted, and a fit gives the rest."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from mfu_meter.base.work import Traffic
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating import call_fit
from mfu_meter.flops.estimating.call_fit import CallFit, Cost
from mfu_meter.flops.estimating.polynomial import Point
from mfu_meter.flops.estimating.schedule import Schedule
from mfu_meter.flops.estimating.step_records import StepRecords
from mfu_meter.flops.estimating.unchecked import UNCHECKED, UncheckedCalls
from mfu_meter.flops.formulas.pairs import MASKED
from mfu_meter.flops.roofline import traffic_of
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, Step
from mfu_meter.timing.strides import Stride
from mfu_meter.timing.sums import NEGLIGIBLE_SHARE

_MOST_FORMS = 64
_MOST_RECORDS = 4096
# An audit is a count of a call that seems known. The second call gets one, in case the model keeps a cache of its
# own. Then they thin out, to one in so many calls that they cost under a thousandth of the time.
_AUDIT_GROWTH, _LONGEST_AUDIT_GAP = 16, 20_000
# Audits once work is seen to vary at one shape, and the calls between them.
_SAMPLES_IF_VARYING, _SAMPLING_GAP = 16, 16
_MISPRICED = "a model's work changed in a way that its arguments do not show, so some of its calls were priced wrongly."
_MASKS_SAMPLED = "in rollouts and inference, masks are read only in the few calls that are counted."


@dataclass(slots=True)
class _Form:
    fit: CallFit
    unchecked: UncheckedCalls = field(default_factory=UncheckedCalls)
    calls: int = 0
    next_audit: int = 0
    samples_owed: int = _SAMPLES_IF_VARYING
    has_window: bool = False  # that a kernel was told of, and that no cache's length shows
    was_trusted: bool = False  # a call that was not counted has been priced as exact
    # Of the last count with a floor. Its floor over the longer of its compute and transfer times, and the FLOPs
    # that it ran for each model FLOP.
    floor_ratio: float = 1
    running_ratio: float = 1


@dataclass(slots=True)
class StridePlan:
    """Calls whose sizes grow in a straight line, as those of passes that each add one token do."""

    first: Call
    growth: Point
    stride: Stride
    form: _Form
    calls: int = 0  # that have begun

    def latest(self) -> tuple[Point, float, float]:
        """The latest call's sizes and their excess over the counts, and the FLOPs of the calls so far."""
        calls, (first, last) = self.calls, (self.stride.first.flops or 0, self.stride.last.flops or 0)
        point = _grown(self.first.shape.sizes, self.growth, calls - 1)
        excess = self.form.fit.excess(point) if self.first.may_hide_limit and any(self.growth) else 0
        return point, excess, calls * (first + (last - first) * (calls - 1) / (2 * self.stride.most_calls))


class CallPricer:
    """For the training thread. Until `confirm`, its counts may be of evaluation, and they raise no doubt."""

    def __init__(self, records: StepRecords, now: Callable[[], float]) -> None:
        self.counting_seconds = 0.0
        self.can_count = True
        self.open_plan: StridePlan | None = None  # of a hand-written loop, which may stop at any call
        self._records = records
        self._now, self._began = now, now()
        self._forms: dict[Hashable, _Form] = {}
        self._known: dict[Call, tuple[_Form, Step, float]] = {}  # with each one's excess over the counts
        self._budgets: dict[str, Schedule] = defaultdict(Schedule)
        self._counts = 0
        self._findings: Count | None = Count()  # None once they are passed on as they come

    @property
    def counted_calls(self) -> int:
        return self._counts if self._findings is None else 0

    def confirm(self) -> None:
        """The calls are work."""
        if (findings := self._findings) is not None:
            self._findings = None
            self._records.add_findings(findings)

    def doubts(self, model_flops: float) -> tuple[str, ...]:
        """For any thread."""
        unchecked = sum(form.unchecked.flops for form in tuple(self._forms.values()))
        if (plan := self.open_plan) is not None and plan.calls:
            _, excess, flops = plan.latest()
            unchecked += excess * flops
        return (UNCHECKED,) if self._findings is None and unchecked > NEGLIGIBLE_SHARE * model_flops else ()

    def price(self, call: Call) -> Step | None:
        """For a call that is about to run. None means that it should be counted."""
        form, record, excess = self._known.get(call) or (self._form_of(call), None, 0)
        form.calls += 1
        if form.calls >= form.next_audit and self.can_count:
            return None
        if record is None and self._exact(form, call):
            _, record, excess = self._known[call]
        point, unchecked = call.shape.sizes, form.unchecked
        if record is None:
            return None if form.fit.wants_count(point) and self._afford(call.kind) else self.estimate(call)
        if excess and unchecked.would_be_settled_by(point, excess) and self._afford(call.kind):
            return None
        unchecked.add(point, excess, record.flops or 0)
        return record

    def price_again(self, call: Call) -> Step | None:
        """For a call that is like its form's last one. None means that `price` must be asked."""
        form, record, excess = self._known.get(call) or (None, None, 0)
        if form is None or excess or (form.calls + 1 >= form.next_audit and self.can_count):
            return None
        form.calls += 1
        return record

    def plan_stride(self, call: Call, growth: Point, longest: float) -> StridePlan | None:
        """From a call that is about to run, if the next ones are each larger by `growth` and their costs are known."""
        form, point = self._form_of(call), call.shape.sizes
        calls = min(longest, form.next_audit - form.calls - 1 if self.can_count else longest)
        if any(growth):
            calls = min(calls, self._reach(form, call, growth))
        if calls < 2:
            return None
        final = call._replace(shape=call.shape._replace(sizes=_grown(point, growth, int(calls) - 1)))
        for each in (call, final):
            if each not in self._known:
                self._exact(form, each)
        (_, first, excess), (_, last, _) = (self._known.get(each, (form, None, 0)) for each in (call, final))
        if first is None or last is None or not (first.exact and last.exact if any(growth) else not excess):
            return None
        return StridePlan(call, growth, Stride(first, last, int(calls)), form)

    def end_stride(self, plan: StridePlan) -> None:
        if plan.calls:
            plan.form.calls += plan.calls
            plan.form.unchecked.add(*plan.latest())

    def price_earlier(self, call: Call) -> Step | None:
        """For a call that ran before anyone knew that it was one. None unless that can be done exactly."""
        return self._exact(self._form_of(call), call, anywhere=True)

    def estimate(self, call: Call) -> Step:
        """The best that can be said without a count."""
        form, point = self._form_of(call), call.shape.sizes
        cost = form.fit.exact(point, anywhere=True) or form.fit.estimate(point, _amount(call))
        if cost is None:
            return Step(kind=call.kind, samples=call.samples, tokens=call.tokens, is_step=False)
        return self._remember(form, call, self._record(form, call, cost, exact=False))

    def add_count(self, call: Call, counter: StepCounter) -> Step:
        """Returns the counted call's record."""
        count, form, point = counter.total(), self._form_of(call), call.shape.sizes
        self._counts += 1
        self.counting_seconds += counter.measured_seconds
        self._records.add_devices(count, None)
        expected = form.fit.exact(point, anywhere=True)
        if form.was_trusted and expected is not None and not expected.work.has_flops_of(count.work):
            count.doubts.add(_MISPRICED)
        if counter.attention == MASKED and count.depends_on_data:
            count.doubts.add(_MASKS_SAMPLED)
        form.has_window |= count.has_window and call.kind != DECODE
        if self._findings is None:
            self._records.add_findings(count)
        else:
            self._findings.add(Count(uncounted=count.uncounted, doubts=count.doubts))
        ops, peaks, bandwidth = self._records.roofline(count)
        traffic = traffic_of(ops, peaks, bandwidth)
        streamed = sum(op.bytes_moved * times for op, times in ops if op.precision)
        form.fit.add(point, Cost(count.work, streamed, traffic.bytes_moved - streamed, _amount(call)))
        form.unchecked.add_count(point, form.fit)
        self._known.clear()
        self._plan_audit(form)
        self._budgets[call.kind].note_cost(counter.cost_seconds)
        record = self._records.of_call(call, count.work, exact=True)
        if traffic.floor_seconds and record.peak_flops and record.flops and bandwidth:
            computing = traffic.floor_seconds - traffic.memory_seconds
            form.running_ratio = computing * record.peak_flops / record.flops
            form.floor_ratio = traffic.floor_seconds / max(computing, traffic.bytes_moved / bandwidth)
        # Never 0 seconds, which is how the timeline knows a call that was not counted.
        return replace(record, traffic=traffic, counting_seconds=max(counter.cost_seconds, 1e-9))

    def _reach(self, form: _Form, call: Call, growth: Point) -> float:
        """Where a limit may hide, a stride stops where the counts end, and before a call that settles a doubt."""
        point, limit = call.shape.sizes, None
        if call.may_hide_limit:
            excess = form.fit.excess(point)
            if excess and form.unchecked.would_be_settled_by(point, excess):
                return 0
            limit = form.unchecked.unsettled_up_to(excess) if excess else form.fit.largest
        return form.fit.reach(point, growth, limit)

    def _form_of(self, call: Call) -> _Form:
        is_one_token = call.kind == DECODE and call.tokens == call.samples
        key = call.kind, is_one_token, call.shape.form, len(call.shape.sizes)
        if (form := self._forms.get(key)) is None:
            degrees = call_fit.OF_ANYTHING if call.kind == FORWARD_ONLY else call_fit.OF_SEQUENCES
            form = _Form(CallFit(call_fit.OF_ONE_TOKEN if is_one_token else degrees))
            if len(self._forms) == _MOST_FORMS:
                del self._forms[next(iter(self._forms))]
                form.next_audit = _LONGEST_AUDIT_GAP  # so that even its first count comes out of the budget
            self._forms[key] = form
        return form

    def _exact(self, form: _Form, call: Call, *, anywhere: bool = False) -> Step | None:
        cost = form.fit.exact(call.shape.sizes, anywhere=anywhere)
        if cost is None:
            return None
        form.was_trusted = True
        excess = form.fit.excess(call.shape.sizes) if call.may_hide_limit or form.has_window else 0
        if excess and call.kind != DECODE and form.fit.is_flat(cost.work):
            excess = 0  # the number that has grown is no length, and may be a seed or a step's
        return self._remember(form, call, self._record(form, call, cost, exact=True), excess)

    def _record(self, form: _Form, call: Call, cost: Cost, *, exact: bool) -> Step:
        work, streamed, other, _ = cost
        records, moved = self._records, streamed + other
        peak, bandwidth = records.peak_of(work), records.bandwidth
        if peak and bandwidth:
            computing = form.running_ratio * work.flops / peak
            floor = form.floor_ratio * max(computing, moved / bandwidth.bytes_per_second)
            traffic = Traffic(moved, floor, floor - computing, streamed / bandwidth.bytes_per_second)
        else:
            traffic = Traffic(moved)
        return records.of_call(call, work, traffic, exact=exact)

    def _remember(self, form: _Form, call: Call, record: Step, excess: float = 0) -> Step:
        if len(self._known) == _MOST_RECORDS:
            self._known.clear()
        self._known[call] = form, record, excess
        return record

    def _afford(self, kind: str) -> bool:
        return self.can_count and self._budgets[kind].afford(self._now() - self._began)

    def _plan_audit(self, form: _Form) -> None:
        if form.fit.has_one_count:
            gap = 1
        elif form.fit.varies and form.samples_owed:
            form.samples_owed -= 1
            gap = _SAMPLING_GAP
        else:
            gap = min(max(form.calls, form.fit.shapes**2) * _AUDIT_GROWTH, _LONGEST_AUDIT_GAP)
        # At random, so that no period in the work can hide, and alike on all ranks.
        form.next_audit = form.calls + random.Random(form.calls).randint(max(gap // 2, 1), gap)


def _grown(point: Point, growth: Point, times: int) -> Point:
    return tuple([size + times * more for size, more in zip(point, growth, strict=True)])


def _amount(call: Call) -> float:
    return call.tokens or call.samples or 1
