"""Follows transformers' `generate`, and records each of its passes as a call, with the sampling that follows it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from operator import add, getitem, sub
from threading import get_ident
from typing import Any, Protocol

from torch import Size, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts import huggingface_private as private
from mfu_meter.core.rollouts.call_recorder import CallRecorder
from mfu_meter.core.rollouts.generated import GeneratedTokens
from mfu_meter.flops.call_shapes import Call, CallShape, MainInput, ShapeReader, main_input_of
from mfu_meter.flops.huggingface_caches import KeyReader
from mfu_meter.flops.models import tag_of
from mfu_meter.flops.peft_adapters import Adapters
from mfu_meter.timing.marks import CallBegan
from mfu_meter.timing.phases import CALL
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL
from mfu_meter.torch_glue import mode_stack
from mfu_meter.torch_glue.patches import Shared, Wrap, patch
from mfu_meter.torch_glue.private import is_compiling, never_compiled

Finish = Callable[[Any], None]  # is given what the wrapped method has returned
_DOING = "following generate()"
_GUIDED = "with guidance_scale, generate() makes a second pass for each token, whose length is not seen."
_HIDDEN_WINDOW = (
    "generate() went past flash attention's sliding window, which caches show only from transformers 4.56 on."
)
_STRIDE_SECONDS = 0.25  # after which one ends, so that the figures keep up with a slow model


class Admits(Protocol):
    def __call__(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        """Whether a generation of this many sequences is work. `until` is run once it has ended."""


class Generations:
    """One meter's side of the patches. Any thread may generate, and `admits` says which are followed."""

    def __init__(self, recorder: Recorder, calls: CallRecorder, admits: Admits, problems: Problems) -> None:
        self.generated = GeneratedTokens(calls.add_generated)
        self.problems = problems
        self.is_watching = False
        self._recorder, self._loop = recorder, recorder.loop
        self._calls = calls
        self._now = recorder.log.now
        self._admits = admits
        self._shapes = ShapeReader()
        self._open: _Decoding | None = None  # the outermost that is followed
        # The samples and tokens of an encoder that just ran.
        self._encoded: tuple[int, int | None] | None = None
        # The latest form of decoding passes, with the growth of their sizes and of their keys.
        self._steady: tuple[Hashable, tuple[int, ...] | None, list[int]] = None, None, []

    def watch(self, until: Cleanup) -> None:
        """If the program has imported transformers by now. It may be called again."""
        if not self.is_watching and private.generating_class() is not None:
            self.is_watching = True
            with self.problems.guard("watching generate()"):
                _patches.use(until, self)

    def encode(
        self, until: Cleanup, model: nn.Module, args: Any, kwargs: Any, *, is_text: bool
    ) -> Finish | None:
        if self._loop.thread is None or not self._admits(model, 0, until):
            return None
        inputs = private.encoder_inputs(args, kwargs, is_text=is_text)
        main = main_input_of(inputs[:1], {}) if is_text else None
        shape = self._shapes.read((_name_of(model), "encoder"), main, inputs, {})
        samples, tokens = (main.rows, main.length and main.rows * main.length) if main else (None, None)
        self._encoded = (main.rows, tokens) if main else None
        until.add(self._calls.drop_to, len(self._calls.levels))
        self._calls.begin_call(Call(PREFILL, shape, samples, tokens))
        return lambda result: self._calls.end_call()

    def decode(self, until: Cleanup, model: nn.Module, args: Any, kwargs: Any) -> Finish | None:
        outer, prompts = self._open, (args[0] if args else kwargs["input_ids"]).shape
        if self._loop.thread is None:
            return None
        if outer is not None and get_ident() == self._loop.thread:  # a draft model's, for the outer one
            self._follow(until, outer, model, is_draft=True)
            return None
        encoded, self._encoded = self._encoded, None
        samples = prompts[0] // private.rows_per_prompt(kwargs)
        if not self._admits(model, samples * (kwargs["generation_config"].num_return_sequences or 1), until):
            return None
        if private.is_guided(kwargs):
            self._calls.doubt_if_work(_GUIDED)
        began = None
        if not (self._loop.trains or self._loop.in_step or self._loop.phase is CALL):
            samples, tokens = encoded or (samples, samples * private.prompt_length(prompts, kwargs) or None)
            share = self._calls.records.share
            began = CallBegan(True, share.samples(samples), share.tokens(tokens))
        until.add(setattr, self, "_open", None)
        until.add(setattr, self._loop, "unhooked_thread", None)
        self._loop.unhooked_thread = get_ident()
        until.add(self._calls.drop_to, len(self._calls.levels))
        decoding = self._open = _Decoding(began, takes_drafts=private.takes_drafts(kwargs))
        self._follow(until, decoding, model, is_draft=False)
        return partial(self._finish, decoding, model, prompts, kwargs)

    def _follow(self, until: Cleanup, decoding: _Decoding, model: nn.Module, *, is_draft: bool) -> None:
        name, thread, is_open = _name_of(model), get_ident(), True

        @never_compiled
        def announce(keywords: dict[str, Any]) -> None:
            if is_open and get_ident() == thread == self._loop.thread:
                try:
                    if not (decoding.room and self._joins_stride(decoding)):
                        self._before_pass(decoding, name, keywords)
                except Exception as error:
                    self.problems.failed(_DOING, error)

        def close() -> None:
            nonlocal is_open
            is_open = False  # the wrapper stays if another library has wrapped it since

        if not (is_draft and name in decoding.models):
            decoding.models.add(name)
            until.add(decoding.models.discard, name)
            until.add(close)
            patch(until, model, private.BEFORE_EACH_PASS, partial(_Announcing, announce))

    def _joins_stride(self, decoding: _Decoding) -> bool:
        """It does for as long as the cache grows as it did. In a window it stops growing."""
        keys = decoding.keys
        for index, read in enumerate(decoding.key_readers):
            if read()[0] != keys[index] + decoding.keys_growth[index]:
                return False
        if self._now() > decoding.stride_due:
            return False
        decoding.keys, decoding.room = [*map(add, keys, decoding.keys_growth)], decoding.room - 1
        self._calls.levels[-1].calls += 1
        return True

    def _before_pass(self, decoding: _Decoding, model: Hashable, keywords: dict[str, Any]) -> None:
        main = main_input_of((), keywords) or MainInput(1)
        shape, length = self._shapes.read(model, main, (), keywords), main.length or 1
        if keywords.get("use_cache") is False:
            kind = FORWARD_ONLY
        elif model not in decoding.prefilled or (length > 1 and not decoding.takes_drafts):
            kind = PREFILL  # which may come in chunks
            decoding.prefilled.add(model)
        else:
            kind = DECODE
        call = Call(kind, shape, main.rows, main.rows * length)
        if decoding.kind is None:
            self._calls.begin_call(call, decoding.began)
        else:
            is_steady = kind == DECODE and shape.cached_keys is not None and not decoding.takes_drafts
            decoding.room = self._calls.next_call(call, self._growth(decoding, shape) if is_steady else None)
        decoding.kind = kind

    def _growth(self, decoding: _Decoding, shape: CallShape) -> tuple[int, ...] | None:
        """Of each size from this pass to the next, going by the last two, or else by the last generation."""
        before, keys_before = decoding.shape, decoding.keys
        decoding.key_readers = self._shapes.key_readers()
        level, keys = self._calls.levels[-1], [read()[0] for read in decoding.key_readers]
        decoding.shape, decoding.keys, decoding.stride_due = shape, keys, self._now() + _STRIDE_SECONDS
        if before is None or before.form != shape.form:
            form, growth, decoding.keys_growth = self._steady
            return growth if form == shape.form and len(growth or ()) == len(shape.sizes) else None
        passes = level.calls if level.stride else 1
        grown = [
            divmod(size - earlier, passes) for size, earlier in zip(shape.sizes, before.sizes, strict=True)
        ]
        decoding.keys_growth = list(map(sub, keys, keys_before))
        growth = None if any(left for _, left in grown) else tuple(each for each, _ in grown)
        self._steady = shape.form, growth, decoding.keys_growth
        return growth

    def _finish(self, decoding: _Decoding, model: nn.Module, prompts: Size, kwargs: Any, result: Any) -> None:
        if decoding.kind is None or self._loop.thread is None:
            return
        calls, sequences = self._calls, private.sequences_in(result)
        if self._loop.phase is CALL and (counter := calls.levels[-1].counter) is not None:
            counter.paused = True
        length = sequences.shape[1] - prompts[1] + private.prompt_length(prompts, kwargs)
        if private.has_passed_hidden_window(model, length):
            calls.doubt_if_work(_HIDDEN_WINDOW)
        self.generated.add(sequences[:, prompts[1] :], private.endings(kwargs), calls.account, decoding.kind)
        calls.end_call()
        self._recorder.add_gathered(sequences)


class _Decoding:
    """One run of a decoding loop."""

    def __init__(self, began: CallBegan | None, *, takes_drafts: bool) -> None:
        self.began = began
        self.takes_drafts = takes_drafts  # so a later pass may hold several tokens of each sequence
        self.kind: str | None = None  # of the latest pass
        self.models: set[Hashable] = set()  # whose passes are being announced
        self.prefilled: set[Hashable] = set()
        # Of the open stride: its first pass's shape, how many more passes it may take, and until when.
        self.shape: CallShape | None = None
        self.room = 0
        self.stride_due = 0.0
        # The cache's lengths in the latest pass, and by how much they had grown.
        self.key_readers: list[KeyReader] = []
        self.keys: list[int] = []
        self.keys_growth: list[int] = []


class _Announcing:
    """Wraps the method that gives a pass its keywords. In a copy or a pickle of the model, it is that method."""

    def __init__(self, announce: Callable[[Any], None], original: Callable[..., Any]) -> None:
        self._announce = announce
        self._original = original

    @partial(never_compiled, nor_callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = self._original(*args, **kwargs)
        if not is_compiling():
            self._announce(keywords)
        return keywords

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self._original], 0)


def _name_of(model: nn.Module) -> Hashable:
    return tag_of(model), model.training, Adapters(model).state()


def _following(begin: Callable[..., Finish | None]) -> Wrap:
    """For a method of the class that generates. `begin` is a method of `Generations`."""

    @never_compiled
    def start(until: Cleanup, model: nn.Module, args: Any, kwargs: Any) -> list[tuple[Generations, Finish]]:
        started = []
        for each in _patches.users:
            with each.problems.guard(_DOING):
                if finish := begin(each, until, model, args, kwargs):
                    started.append((each, finish))
        return started

    @never_compiled
    def end(started: list[tuple[Generations, Finish]], result: Any) -> None:
        for each, finish in reversed(started):
            with each.problems.guard(_DOING):
                finish(result)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(model, *args, **kwargs)
            until = _new_cleanup()
            try:
                started = start(until, model, args, kwargs)
                result = original(model, *args, **kwargs)
                end(started, result)
                _undo(until)
            except BaseException:  # not `finally`, whose own first line a Ctrl-C could cut off
                _undo(until)
                raise
            return result

        return never_compiled(method, nor_callees=False)

    return wrap


@never_compiled
def _new_cleanup() -> Cleanup:
    return Cleanup()


@never_compiled
def _undo(until: Cleanup) -> None:
    try:
        until.run()
        mode_stack.remove_stopped()  # a counter that another thread has stopped, by closing the meter
    except Exception as error:
        for each in _patches.users[:1]:
            each.problems.failed(_DOING, error)


def _patch_generate(until: Cleanup) -> None:
    owner = private.generating_class()
    for name in private.DECODING_LOOPS:
        patch(until, owner, name, _following(Generations.decode))
    for name in private.OLD_DECODING_LOOPS:
        if hasattr(owner, name):
            patch(until, owner, name, _following(Generations.decode))
    for name in (*private.TEXT_ENCODERS, private.IMAGE_ENCODER):
        if hasattr(owner, name):
            patch(
                until,
                owner,
                name,
                _following(partial(Generations.encode, is_text=name in private.TEXT_ENCODERS)),
            )


_patches = Shared(_patch_generate)
