"""Follows transformers' `generate`, and records each of its passes as a call, with the sampling that follows it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from operator import getitem
from threading import get_ident
from typing import Any

from torch import Size, Tensor, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.passes import Passes
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts import huggingface_private as private
from mfu_meter.core.rollouts.calls import Calls
from mfu_meter.flops.call_shapes import MainInput, ModelCall, ShapeReader, main_input_of
from mfu_meter.flops.models import tag_of
from mfu_meter.flops.peft_adapters import Adapters
from mfu_meter.timing.marks import CallBegan, Generated
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL
from mfu_meter.torch_glue import mode_stack
from mfu_meter.torch_glue.patches import Shared, Wrap, patch
from mfu_meter.torch_glue.private import is_compiling, never_compiled

Finish = Callable[[Any], None]  # is given what the wrapped method has returned
# Whether a model's generation of so many sequences is work. The cleanup is run once that has ended.
Admits = Callable[[nn.Module, int, Cleanup], bool]
_DOING = "following generate()"
_GUIDED = "with guidance_scale, generate() makes a second pass for each token, whose length is not seen."
_HIDDEN_WINDOW = (
    "generate() went past flash attention's sliding window, which caches show only from transformers 4.56 on."
)


class Generations:
    """One meter's side of the patches. Any thread may generate, and `admits` says which are followed."""

    def __init__(
        self, recorder: Recorder, calls: Calls, passes: Passes, admits: Admits, problems: Problems
    ) -> None:
        self.problems, self.watching = problems, Cleanup()
        self._recorder, self._loop, self._records = recorder, recorder.loop, recorder.records
        self._calls, self._passes, self._admits = calls, passes, admits
        self._shapes = ShapeReader()
        self._open: _Decoding | None = None  # the outermost that is followed
        # The samples and tokens of an encoder that just ran.
        self._encoded: tuple[int, int | None] | None = None

    def watch(self) -> None:
        """If the program has imported transformers by now. It may be called again."""
        if self not in _patches.users and private.generating_class() is not None and self._loop.thread:
            with self.problems.guard("watching generate()"):
                _patches.use(self.watching, self)

    def encode(
        self, until: Cleanup, model: nn.Module, args: Any, kwargs: Any, *, is_text: bool
    ) -> Finish | None:
        if self._loop.thread is None or self._open is not None or not self._admits(model, 0, until):
            return None
        inputs, name = private.encoder_inputs(args, kwargs, is_text=is_text), (_name_of(model), "encoder")
        main = main_input_of(inputs[:1], {}) if is_text else None
        samples, tokens = (main.rows, main.length and main.rows * main.length) if main else (None, None)
        self._encoded = (main.rows, tokens) if main else None
        self._take_over(until)
        call = ModelCall(PREFILL, self._shapes.read(name, main, inputs, {}), samples, tokens)
        self._calls.begin_call(call, type(model).__name__, name)
        return lambda result: self._calls.end_call()

    def decode(self, until: Cleanup, model: nn.Module, args: Any, kwargs: Any, *, loop: str) -> Finish | None:
        outer, prompts = self._open, (args[0] if args else kwargs["input_ids"]).shape
        if self._loop.thread is None:
            return None
        if outer is not None and get_ident() == self._loop.thread:  # a draft model's, for the outer one
            self._follow(until, outer, model)
            return None
        encoded, self._encoded = self._encoded, None
        samples = prompts[0] // private.rows_per_prompt(kwargs)
        if not self._admits(model, samples * (kwargs["generation_config"].num_return_sequences or 1), until):
            return None
        if private.is_guided(kwargs):
            self._calls.held.if_work(partial(self._records.doubt, _GUIDED))
        began = None
        if not (self._loop.trains or self._loop.in_step):
            samples, tokens = encoded or (samples, samples * private.prompt_length(prompts, kwargs) or None)
            began = CallBegan(True, self._records.share.samples(samples), self._records.share.tokens(tokens))
        self._take_over(until)
        until.add(setattr, self, "_open", None)
        decoding = self._open = _Decoding(began, takes_drafts=loop == private.WITH_DRAFTS)
        self._follow(until, decoding, model)
        return partial(self._finish, decoding, model, prompts, kwargs)

    def _take_over(self, until: Cleanup) -> None:
        """Its passes need no hooks, and a call that is still open at the end has raised."""
        until.add(self._passes.ignore, False)
        until.add(self._calls.drop_call)
        self._passes.ignore(True)

    def _follow(self, until: Cleanup, decoding: _Decoding, model: nn.Module) -> None:
        name, kind, thread = _name_of(model), type(model).__name__, get_ident()

        @never_compiled
        def announce(keywords: dict[str, Any]) -> None:
            # The wrapper stays afterwards if another library has wrapped it since.
            if name in decoding.models and get_ident() == thread == self._loop.thread:
                self.problems.attempt(_DOING, self._before_pass, decoding, name, kind, keywords)

        if name not in decoding.models:
            until.add(decoding.models.discard, name)
            decoding.models.add(name)
            patch(until, model, private.BEFORE_EACH_PASS, partial(_Announcing, announce))

    def _before_pass(self, decoding: _Decoding, name: Hashable, model: str, keywords: dict[str, Any]) -> None:
        main = main_input_of((), keywords) or MainInput(1)
        shape, length = self._shapes.read(name, main, (), keywords), main.length or 1
        if keywords.get("use_cache") is False:
            kind = FORWARD_ONLY
        elif name not in decoding.prefilled or (length > 1 and not decoding.takes_drafts):
            kind = PREFILL  # which may come in chunks
            decoding.prefilled.add(name)
        else:
            kind = DECODE
        began, decoding.kind = decoding.began if decoding.kind is None else None, kind
        self._calls.begin_call(ModelCall(kind, shape, main.rows, main.rows * length), model, name, began)

    def _finish(self, decoding: _Decoding, model: nn.Module, prompts: Size, kwargs: Any, result: Any) -> None:
        if decoding.kind is None or self._loop.thread is None:
            return
        calls, sequences = self._calls, private.sequences_in(result)
        calls.pause_count()
        length = sequences.shape[1] - prompts[1] + private.prompt_length(prompts, kwargs)
        if private.has_passed_hidden_window(model, length):
            calls.held.if_work(partial(self._records.doubt, _HIDDEN_WINDOW))
        self._count_tokens(sequences[:, prompts[1] :], decoding.kind, kwargs)
        calls.end_call()
        self._recorder.add_gathered(sequences)

    def _count_tokens(self, new: Tensor, kind: str, kwargs: Any) -> None:
        """It never waits for the device."""
        recorder, held, slots, share = (
            self._recorder,
            self._calls.held,
            new.numel(),
            self._records.share.tokens,
        )

        def add(real: int) -> None:
            held.if_work(
                partial(recorder.log.note, Generated(kind, share(real) or 0, share(slots - real) or 0))
            )

        if not private.end_tokens(kwargs):
            add(slots)
        elif recorder.reads.can_read(new):
            recorder.reads.ask(private.real_tokens(new, kwargs), add)


@dataclass
class _Decoding:
    """One run of a decoding loop."""

    began: CallBegan | None
    takes_drafts: bool  # so a later pass may hold several tokens of each sequence
    kind: str | None = None  # of the latest pass
    models: set[Hashable] = field(default_factory=set)  # whose passes are being announced
    prefilled: set[Hashable] = field(default_factory=set)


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
            each.problems.attempt(_DOING, finish, result)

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
    for name in (*private.DECODING_LOOPS, *filter(partial(hasattr, owner), private.OLD_DECODING_LOOPS)):
        patch(until, owner, name, _following(partial(Generations.decode, loop=name)))
    for name in filter(partial(hasattr, owner), (*private.TEXT_ENCODERS, private.IMAGE_ENCODER)):
        patch(
            until, owner, name, _following(partial(Generations.encode, is_text=name != private.IMAGE_ENCODER))
        )


_patches = Shared(_patch_generate)
