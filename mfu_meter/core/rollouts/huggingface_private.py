"""Every name in transformers' `generate` that the meter leans on. It imports no transformers.

`generate` itself is not wrapped: a script may hold the bound method from before the meter opened, and many models
override it. All of those go through the methods below.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Size, Tensor

MODULE = "transformers.generation.utils"
# Each is given the model and the prompts' ids, and decodes until all sequences have ended.
WITH_DRAFTS = "_assisted_decoding"  # whose later passes may hold several tokens of each sequence
DECODING_LOOPS = ("_sample", "_beam_search", WITH_DRAFTS)
# Likewise, in releases before 4.57, each of which has some of them.
OLD_DECODING_LOOPS = (
    "_contrastive_search",
    "_dola_decoding",
    "_group_beam_search",
    "_constrained_beam_search",
)
# These run an encoder before that. A release has only some of them.
TEXT_ENCODERS = (
    "_prepare_text_encoder_decoder_kwargs_for_generation",
    "_prepare_encoder_decoder_kwargs_for_generation",
)
IMAGE_ENCODER = "_prepare_multimodal_encoder_kwargs_for_generation"
BEFORE_EACH_PASS = "prepare_inputs_for_generation"  # which returns the pass's keywords
_USUAL_CRITERIA = ("MaxLengthCriteria", "MaxTimeCriteria", "EosTokenCriteria")


def generating_class() -> Any:
    """None until the program has imported it."""
    return getattr(sys.modules.get(MODULE), "GenerationMixin", None)


def encoder_inputs(args: tuple[Any, ...], keywords: Mapping[str, Any], *, is_text: bool) -> tuple[Any, ...]:
    """From an encoder method's arguments: the text's ids or the speech, if any, and then the model's keywords."""
    names = ("inputs_tensor", "model_kwargs") if is_text else ("model_kwargs",)
    return (*args[: len(names)], *(keywords[name] for name in names[len(args) :]))


def rows_per_prompt(keywords: Mapping[str, Any]) -> int:
    """From a decoding loop's keywords, as are the next."""
    config = keywords["generation_config"]
    return int(max(config.num_beams or 1, config.num_return_sequences or 1))


def prompt_length(ids_shape: Size, keywords: Mapping[str, Any]) -> int:
    embeddings = keywords.get("inputs_embeds")
    return ids_shape[1] if embeddings is None else int(embeddings.shape[1])


def is_guided(keywords: Mapping[str, Any]) -> bool:
    return keywords["generation_config"].guidance_scale not in (None, 1)


def end_tokens(keywords: Mapping[str, Any]) -> list[int]:
    """Without any, transformers pads no sequence."""
    ends = keywords["generation_config"].eos_token_id
    is_list = isinstance(ends, list | tuple | Tensor) and getattr(ends, "ndim", 1) > 0
    return [each for each in (ends if is_list else [ends]) if each is not None]


def real_tokens(new: Tensor, keywords: Mapping[str, Any]) -> Tensor:
    """How many of these ids, which follow the prompts, are not the padding after a sequence's end."""
    is_end, padding = torch.zeros_like(new, dtype=torch.bool), keywords["generation_config"].pad_token_id
    for token in end_tokens(keywords):
        is_end |= new == token
    is_real = is_end.cumsum(1) == is_end  # no end has come before it
    may_stop = any(type(each).__name__ not in _USUAL_CRITERIA for each in keywords["stopping_criteria"])
    if may_stop and padding is not None:  # then only the padding shows its end
        is_real &= (is_end | (new != padding)).flip(1).cumsum(1).flip(1) > 0
    return is_real.sum()


def has_passed_hidden_window(model: Any, length: int) -> bool:
    """Before 4.56, flash attention keeps to a window that the cache's lengths do not show."""
    config = getattr(model, "config", None)
    if not str(getattr(config, "_attn_implementation", "")).startswith("flash"):
        return False
    window = getattr(getattr(config, "text_config", config), "sliding_window", None)
    has_sliding_layers = hasattr(sys.modules.get("transformers.cache_utils"), "DynamicSlidingWindowLayer")
    return isinstance(window, int) and length > window and not has_sliding_layers


def sequences_in(result: Any) -> Any:
    return getattr(result, "sequences", result)
