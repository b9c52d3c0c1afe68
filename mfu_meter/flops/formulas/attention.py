"""The FLOPs of fused attention, on each backend.

Forward is two matmuls, Q K^T and P V: 2 x heads x (query, key) pairs x (key width + value width).
Backward is four, so twice that, and it also computes Q K^T again.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from mfu_meter.flops.formulas.registry import Call, OpFlops, register_formula, values_of

# What the backends call the offsets at which packed documents begin.
_QUERY_OFFSETS = ("cum_seq_q", "cu_seqlens_q", "cu_seq_q", "seqstart_q")
_KEY_OFFSETS = ("cum_seq_k", "cu_seqlens_k", "cu_seq_k", "seqstart_k")


def _attention(call: Call, *, heads_first: bool, backward: bool) -> OpFlops:
    """A dense layout is [batch, heads, length, width] if `heads_first`, else [batch, length, heads, width].

    With offsets, documents are packed along one dimension: [(1,) tokens, heads, width].
    """
    named = (call.get("query", "q"), call.get("key", "k"), call.get("value", "v"))
    query, key, value = named if call.named else call.args[:3]  # a higher-order op has no names
    query_offsets, key_offsets = call.get(*_QUERY_OFFSETS), call.get(*_KEY_OFFSETS)
    packed = (
        query_offsets is not None and query_offsets.numel() > 1 and not (heads_first and query.dim() == 4)
    )
    guessed = False
    if query.is_nested:  # [batch, heads, ragged length, width]
        heads = query.size(1)
        lengths = [(q.shape[-2], k.shape[-2]) for q, k in zip(query.unbind(), key.unbind(), strict=True)]
    elif packed:
        heads = query.shape[-2]
        queries, guessed = _lengths(query_offsets, query.shape[-3])
        keys = _lengths(key_offsets, key.shape[-3])[0] if key_offsets is not None else queries
        used = call.get("seqused_k", "seqlen_k")  # how many of each document's keys are attended to
        lengths = list(zip(queries, values_of(used) or keys, strict=True))
    else:
        length = -2 if heads_first else 1
        heads = query.shape[:-1].numel() // max(query.shape[length], 1)  # of all samples together
        lengths = [(query.shape[length], key.shape[length])]
    is_causal = call.get("is_causal", "causal", "custom_mask_type")
    running = heads * sum(q * k / 2 if is_causal and q == k else q * k for q, k in lengths)
    pairs = running if call.halve_causal else heads * sum(q * k for q, k in lengths)
    flops = 2 * pairs * (query.size(-1) + value.size(-1))
    recomputed = 2 * pairs * query.size(-1) if backward else 0
    ragged = packed or query.is_nested
    share = running / pairs if pairs else 1
    return OpFlops(flops * (1 + backward), query, "attention", recomputed, ragged, guessed, backward, share)


def _lengths(offsets: Tensor, tokens: int) -> tuple[Sequence[float], bool]:
    """Each document's length, and whether they had to be taken as equal."""
    values = values_of(offsets)
    if values is None:
        documents = offsets.numel() - 1
        return [tokens / documents] * documents, True
    return [end - start for start, end in pairwise(values)], False


def _register(forward: str, backward: str | None, *, heads_first: bool) -> None:
    register_formula(forward)(partial(_attention, heads_first=heads_first, backward=False))
    if backward:
        register_formula(backward)(partial(_attention, heads_first=heads_first, backward=True))


for _name in (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
    "_scaled_dot_product_attention_math_for_mps",
    "higher_order::flex_attention",
):
    _register(_name, f"{_name}_backward", heads_first=True)
_register("_cudnn_attention_forward", "_cudnn_attention_backward", heads_first=True)

for _forward, _backward in (
    ("_flash_attention_forward", "_flash_attention_backward"),
    ("_flash_attention_forward_no_dropout_inplace", None),
    ("_efficient_attention_forward", "_efficient_attention_backward"),
    ("torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"),
    ("torch_attn::_varlen_attn_out", None),
    ("flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_backward"),
    ("flash_attn::_flash_attn_varlen_forward", "flash_attn::_flash_attn_varlen_backward"),
    ("flash_attn_3::_flash_attn_forward", "flash_attn_3::_flash_attn_backward"),
    ("flash_attn_3::fwd", "flash_attn_3::bwd"),
    ("xformers_flash::flash_fwd", "xformers_flash::flash_bwd"),
    ("xformers_flash3::flash_fwd", "xformers_flash3::flash_bwd"),
    ("xformers::efficient_attention_forward_ck", "xformers::efficient_attention_backward_ck"),
):
    _register(_forward, _backward, heads_first=False)


def _sequence_lengths(tensor: Tensor) -> list[int]:
    return [len(item) for item in tensor.unbind()] if tensor.is_nested else [tensor.shape[1]] * len(tensor)


@register_formula("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
def _inference_fast_path(call: Call) -> OpFlops:
    """A whole self-attention block or encoder layer in one op: a multiply-add for each token and weight."""
    source = call.args[0]
    lengths = _sequence_lengths(source)
    names = ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")
    weights = sum(call.named[name].numel() for name in names if name in call.named)
    attention = 2 * 2 * call.get("embed_dim") * sum(length**2 for length in lengths)  # Q K^T and P V
    return OpFlops(2 * sum(lengths) * weights + attention, source, ragged=source.is_nested)
