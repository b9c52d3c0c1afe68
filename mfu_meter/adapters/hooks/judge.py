"""Tells what a loop's passes without a gradient are for, by what it does around them. It touches no torch.

What comes before most steps is part of them. A loop trains on what its rollouts gather, so those come again and
again, with only a few epochs in between. The rest is evaluation. See docs/internals/rollouts.md.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mfu_meter.timing.marks import Purpose

_MANY_PASSES = 8  # a teacher or a target network takes fewer before a step, and a validation set takes more
_FEWEST_CONTINUATIONS = 2  # passes in a row that each add a token, after which a loop is generating
_FEW_STEPS = 4  # what comes this often is work, however much is trained on in between
# Rows trained on for each row gathered. PPO takes up to 4 epochs on language, and up to 80 for each of two networks
# in control. Between the first two figures, or the last two, generation could be either.
_FEW_EPOCHS, _MOST_EPOCHS_OF_TEXT, _SURELY_A_SAMPLE = 2, 4, 16
_MOST_EPOCHS = 200
# What may wait for a verdict.
_MOST_STEPS, _MOST_BLOCKS, _MOST_PASSES = 64, 32, 65_536
_MOST_REMEMBERED = 4096  # patterns, or loaders


class Seen(NamedTuple):
    """A pass, or a generation."""

    model: Hashable
    in_train_mode: bool  # of the models that are trained
    rows: int
    is_trained: bool = True
    length: int | None = None  # of each row, if they are token ids
    shape: tuple[int, ...] = ()


@dataclass
class Pattern:
    """What is known of the blocks that begin with one model, in one mode."""

    came_first: bool  # before any training
    is_work: bool = False  # which is for good
    is_rollout: bool = False
    is_sure: bool = True
    most_calls: int = 0  # of a block that was work
    source: int | None = None  # that fed the latest such block
    blocks: int = 0
    seconds: float = 0
    missed_flops: float = 0  # of blocks that were taken for evaluation, only since they did not come again


@dataclass(eq=False)
class Block:
    """Passes without a gradient that follow each other for one purpose, and the training that follows them."""

    number: int
    first: Seen
    last: Seen  # of the first one's model, as are the three counts below
    source: int | None  # the loader that fed it
    began: float
    is_familiar: bool  # its first pass is like one that was work
    passes: int = 0
    rows: int = 0
    continuations: int = 0  # in a row, up to the last pass
    generated_rows: int = 0
    calls: int = 0  # of any model
    members: set[tuple[Hashable, bool, int]] = field(default_factory=set)
    purpose: Purpose | None = None
    steps: int = 0
    trained_rows: int = 0
    loader: int | None = None  # that fed the first step
    acts: bool = False  # next to that step, it looks like a policy acting

    @property
    def epochs(self) -> float:
        return self.trained_rows / max(self.generated_rows or self.rows, 1)


class Judge:
    """It is told what the loop does, and calls `decided` once for each block, as soon as it can.

    That is also told whether evaluation or the block's own step comes next. It returns the block's FLOPs.
    """

    def __init__(
        self, no_grad: str, now: Callable[[], float], decided: Callable[[Block, bool], float]
    ) -> None:
        self.patterns: dict[Hashable, Pattern] = {}
        self.block: Block | None = None  # the open one
        self.waiting: list[Block] = []
        self.has_trained = False
        self.training_loaders: set[int] = set()
        self.fetched_from: int | None = None  # since the last pass
        self.missed_flops = 0.0  # taken for evaluation, of patterns that have turned out to be work
        self._no_grad, self._now, self._decided = no_grad, now, decided
        self._numbers = itertools.count()
        self._familiar: set[tuple[Hashable, bool, int]] = set()

    def see_fetch(self, loader: int) -> bool:
        """Whether it is for evaluation that is under way."""
        block, self.fetched_from = self.block, loader
        if block is None or (block.generated_rows and block.source == loader):
            return block is not None and block.purpose is Purpose.EVAL
        if block.source != loader or loader in self.training_loaders:
            self.end_block()
            return False
        self._decide(block, Purpose.EVAL, goes_on=True)  # no step has come of its last batch
        return block.purpose is Purpose.EVAL

    def see_loader_run_out(self) -> None:
        self.fetched_from = None
        self.end_block()

    def see_pass(self, seen: Seen) -> Block:
        block, was_fetched = self.block, self.fetched_from is not None
        if block is None or self._begins_anew(block, seen):
            block = self._begin(seen, generated_rows=0)
        self.fetched_from = None
        block.calls += 1
        if len(block.members) < _MOST_REMEMBERED:
            block.members.add(seen[:3])
        if seen.model == block.first.model:
            continues = block.passes and not was_fetched and _continues(block, seen)
            block.continuations, block.last = block.continuations + 1 if continues else 0, seen
            block.passes, block.rows = block.passes + 1, block.rows + seen.rows
            if block.continuations == _FEWEST_CONTINUATIONS:
                self._add_generated(block, seen.rows)
            elif block.passes == _MOST_PASSES:
                self._give_up(block)
        return block

    def see_generation(self, seen: Seen) -> Block:
        """Without rows, it is only the encoder's pass."""
        block = self.block
        if block is None or not block.generated_rows:
            block = self._begin(seen, generated_rows=max(seen.rows, 1))
        else:
            block.generated_rows += seen.rows
        self.fetched_from = None
        return block

    def see_step(self, step: Seen, *, shares_input: bool) -> None:
        """Of its first pass. `shares_input`: the latest pass without a gradient was given the same tensor."""
        latest = self.waiting[-1] if self.waiting and not self.waiting[-1].steps else None
        if latest is not None and (latest.generated_rows or self.fetched_from is not None):
            latest = None
        loader = latest.source if latest else self.fetched_from
        self.end_block()
        for block in self.waiting:
            block.steps, block.trained_rows = block.steps + 1, block.trained_rows + step.rows
            if block.steps == 1:
                block.loader, block.acts = loader, _acts(block, step)
        if latest is not None and self._has_the_steps_batch(latest, shares_input):
            self._accept(latest)
        for block in reversed(self.waiting.copy()):
            if block.purpose is None:
                self._weigh(block)
        if loader is not None and (latest is None or latest.purpose is Purpose.STEP):
            _make_room(self.training_loaders)
            self.training_loaders.add(loader)
        self.has_trained, self.fetched_from = True, None

    def end_block(self) -> None:
        block, self.block = self.block, None
        if block is not None:
            pattern = self._pattern_of(block)
            pattern.blocks, pattern.seconds = pattern.blocks + 1, pattern.seconds + self._now() - block.began

    def finish(self) -> None:
        self.end_block()
        for block in self.waiting.copy():
            if block.purpose is None and block.is_familiar and self._is_like_earlier_work(block):
                self._accept(block)
            flops = self._decide(block, Purpose.EVAL)
            if block.acts and self._pattern_of(block).came_first:  # it may have been the only rollout
                self.missed_flops += flops

    def _begins_anew(self, block: Block, seen: Seen) -> bool:
        if block.generated_rows:  # scoring belongs to it, and validation does not
            return self.fetched_from is not None and (seen.length is None or seen.model != block.first.model)
        if block.purpose is Purpose.EVAL and block.source is not None:
            return False
        if seen.in_train_mode != block.first.in_train_mode:
            return True
        is_new_in_block = block.purpose is not Purpose.ROLLOUT and seen[:3] not in block.members
        if is_new_in_block and self._has_other_purpose(block, seen):
            return True
        # One pass over each text in eval mode is a validation's. Any of them may yet be a generation's first.
        is_text = seen.length is not None and not seen.in_train_mode and seen.model == block.first.model
        if is_text and block.passes >= _MANY_PASSES / 2 and not _continues(block, seen):
            self._decide(block, Purpose.EVAL, goes_on=True)
            return True
        return False

    def _has_other_purpose(self, block: Block, seen: Seen) -> bool:
        """A teacher's pass, a rollout and a validation may follow each other at once."""
        pattern, is_familiar = self.patterns.get((*seen[:2], False)), seen[:3] in self._familiar
        return (
            is_familiar != block.is_familiar
            or (is_familiar and pattern is not None and pattern.is_rollout)
            or (seen.is_trained and not block.first.is_trained and block.passes >= _MANY_PASSES)
            or any(each.steps and each.first[:3] == seen[:3] for each in self.waiting)
        )

    def _begin(self, first: Seen, generated_rows: int) -> Block:
        block = self.block
        source = block.source if block and self.fetched_from is None else self.fetched_from
        self.end_block()
        is_familiar = first[:3] in self._familiar
        block = self.block = Block(next(self._numbers), first, first, source, self._now(), is_familiar)
        self.waiting.append(block)
        if len(self.waiting) > _MOST_BLOCKS:
            self._give_up(self.waiting[0])
        if self._no_grad == "work" and (first.is_trained or generated_rows):
            self._decide(block, Purpose.ROLLOUT)
        if generated_rows:
            self._add_generated(block, generated_rows)
        elif source is None and first.length is None:
            self._look_back(block)
        return block

    def _add_generated(self, block: Block, rows: int) -> None:
        is_first, block.generated_rows = not block.generated_rows, block.generated_rows + rows
        if not is_first:
            return
        for other in self.waiting[:-1]:
            if other.generated_rows and not other.steps:  # it was validation, on prompts of its own
                self._decide(other, Purpose.EVAL)
        self._look_back(block)

    def _look_back(self, block: Block) -> None:
        """As it begins. If it is a rollout, it should not read as evaluation for as long as it lasts."""
        pattern, earlier = self._pattern_of(block), self._earlier(block)
        if block.generated_rows and self._no_grad == "eval":
            self._decide(block, Purpose.EVAL)
        elif earlier is not None and block.generated_rows:
            pattern.is_sure = pattern.came_first and earlier.epochs <= _FEW_EPOCHS
            most_epochs = _MOST_EPOCHS_OF_TEXT if pattern.came_first else _FEW_EPOCHS
            if earlier.steps > 1 and earlier.epochs > most_epochs:
                self._decide(earlier, Purpose.EVAL)
                pattern.is_sure = False
            elif earlier.steps == 1 or earlier.loader is None:  # otherwise the next step's loader will tell
                self._accept(earlier)
        elif earlier is not None and earlier.acts and (earlier.steps <= _FEW_STEPS or pattern.came_first):
            pattern.is_sure = earlier.first.in_train_mode or earlier.steps <= _FEW_STEPS
            self._accept(earlier)
        block.is_familiar = block.first[:3] in self._familiar
        is_usual = block.generated_rows or (block.is_familiar and pattern.is_rollout)
        if pattern.is_work and is_usual and block.source == pattern.source:
            self._decide(block, Purpose.ROLLOUT)

    def _has_the_steps_batch(self, block: Block, shares_input: bool) -> bool:
        in_train_mode = block.first.in_train_mode
        if block.source is not None:
            return in_train_mode or not self.has_trained or block.source in self.training_loaders
        is_first_teacher = not (self.has_trained or block.first.is_trained)
        return (shares_input or is_first_teacher) and in_train_mode and block.passes <= _MANY_PASSES

    def _weigh(self, block: Block) -> None:
        """A step has followed it."""
        pattern, earlier = self._pattern_of(block), self._earlier(block) if block.steps == 1 else None
        if self._no_grad == "work":
            self._decide(block, Purpose.STEP if block.passes <= _MANY_PASSES else Purpose.ROLLOUT)
        elif block.steps == 1 and self._is_like_earlier_work(block):
            self._accept(block)
        elif earlier is not None and block.generated_rows:
            # A new loader for each round holds what the round gathered. The same one holds fixed data.
            if block.loader != earlier.loader:
                self._accept(earlier)
                self._accept(block)
            else:
                self._decide(earlier, Purpose.EVAL)
                pattern.is_sure = False
        elif earlier is not None and _comes_with_steps(earlier, block, came_first=pattern.came_first):
            self._accept(block)
        elif block.generated_rows:
            if block.steps > 1 and block.epochs > _SURELY_A_SAMPLE:
                self._decide(block, Purpose.EVAL)
                pattern.is_sure = True
        elif block.acts and pattern.came_first:
            if block.steps > _FEW_STEPS and block.epochs > _MOST_EPOCHS:
                self._give_up(block)
        elif block.steps > (_MOST_STEPS if block.first.in_train_mode or block.acts else 2):
            self._give_up(block)
        if block.steps == 1 and not (pattern.is_work or block.generated_rows):
            is_long = block.first.in_train_mode and block.passes >= _MANY_PASSES and block.source is None
            pattern.is_sure = not (block.acts or (is_long and block.first.is_trained))

    def _is_like_earlier_work(self, block: Block) -> bool:
        pattern = self._pattern_of(block)
        if not pattern.is_work or block.generated_rows:
            return pattern.is_work and (block.steps == 1 or block.source == pattern.source)
        is_fed_alike = block.source is None or block.source in self.training_loaders
        is_short = block.calls <= max(2 * pattern.most_calls, _MANY_PASSES / 2)
        return is_fed_alike and (block.acts if pattern.is_rollout and block.steps else is_short)

    def _accept(self, block: Block) -> None:
        """It is work, and so are those like it that wait."""
        pattern, is_rollout = self._pattern_of(block), bool(block.acts or block.generated_rows)
        if block.purpose is not None or (is_rollout and self._no_grad == "eval"):
            self._decide(block, Purpose.EVAL)
            return
        self._decide(block, Purpose.ROLLOUT if is_rollout else Purpose.STEP, goes_on=block.steps == 1)
        self.missed_flops += pattern.missed_flops
        pattern.is_sure |= not is_rollout
        pattern.is_work, pattern.source, pattern.missed_flops = True, block.source, 0
        pattern.is_rollout, pattern.most_calls = is_rollout, max(pattern.most_calls, block.calls)
        _make_room(self._familiar)
        self._familiar |= block.members
        for model, in_train_mode, _ in () if is_rollout else block.members:  # any may come first next time
            self.patterns.setdefault((model, in_train_mode, False), pattern)
        if (earlier := self._earlier(block)) and self._is_like_earlier_work(earlier):
            self._accept(earlier)

    def _give_up(self, block: Block) -> None:
        flops = self._decide(block, Purpose.EVAL)
        if block.source is None or block.source in self.training_loaders:
            self._pattern_of(block).missed_flops += flops

    def _decide(self, block: Block, purpose: Purpose, *, goes_on: bool = False) -> float:
        """A verdict that it has had stands. Returns its FLOPs."""
        if block.purpose is not None:
            return 0
        block.purpose = Purpose.ROLLOUT if purpose is Purpose.EVAL and self._no_grad == "work" else purpose
        self.waiting.remove(block)
        return self._decided(block, goes_on)

    def _earlier(self, block: Block) -> Block | None:
        """The latest of its pattern that waits, with a step between the two."""
        alike = (each for each in reversed(self.waiting) if _name_of(each) == _name_of(block))
        return next((each for each in alike if each.steps > block.steps), None)

    def _pattern_of(self, block: Block) -> Pattern:
        if (pattern := self.patterns.get(name := _name_of(block))) is None:
            _make_room(self.patterns)
            pattern = self.patterns[name] = Pattern(came_first=not self.has_trained)
        return pattern


def _name_of(block: Block) -> Hashable:
    return block.first.model, block.first.in_train_mode, bool(block.generated_rows)


def _acts(block: Block, step: Seen) -> bool:
    first, is_long = block.first, block.passes >= _MANY_PASSES
    if block.source is not None or (first.length is not None and not first.in_train_mode):
        return False
    is_small = 2 * first.rows <= step.rows  # a few environments, against a minibatch
    is_unlike = first.in_train_mode and first.shape != step.shape
    return (is_small and first.is_trained) or (is_long and (is_small or is_unlike))


def _comes_with_steps(earlier: Block, block: Block, *, came_first: bool) -> bool:
    """A loop that takes one step an epoch also evaluates after each, but seldom before the first."""
    gap = earlier.steps - block.steps
    if not block.first.in_train_mode:
        return gap == 1 and came_first and block.passes <= _MANY_PASSES
    return gap == 1 or (gap <= _FEW_STEPS and block.passes <= _MANY_PASSES)


def _continues(block: Block, seen: Seen) -> bool:
    """One more token of the same sequences: alone with a cache, or with all before it up to a longest context."""
    last = block.last
    if last.length is None or seen.length is None or seen.rows != last.rows:
        return False
    is_same = block.continuations > 0 and seen.length == last.length
    return is_same or seen.length == last.length + 1 or seen.length == 1 < last.length


def _make_room(table: set[Any] | dict[Hashable, Pattern]) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
