"""Tiny language models, and the closed forms of their passes."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEADS = 96, 32, 48, 2, 2
EXPERTS, CHOSEN = 4, 2
RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))


def decoder(family="Llama", **settings):
    """It has no token that ends a sequence."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": WIDTH // HEADS,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    config = getattr(transformers, f"{family}Config")(**{**sizes, **settings})
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()


def static_cache(model, rows, length, kind="StaticCache"):
    """Older releases make its tensors at once, and so must be told the rows."""
    sizes = {"max_cache_len": length, **({"max_batch_size": rows} if RELEASE < (4, 56) else {})}
    return getattr(transformers, kind)(config=model.config, **sizes)


def ids(rows, length):
    return torch.randint(3, VOCABULARY, (rows, length))


def pass_flops(rows, queries, keys=None, *, logits=1, experts=False):
    """Of `decoder`. `keys` may differ by layer. The rotary table's product is left out, and is under 0.1%."""
    keys = queries if keys is None else keys
    all_keys = sum(keys) if isinstance(keys, tuple) else LAYERS * keys
    mlp = CHOSEN * 3 * WIDTH * HIDDEN + WIDTH * EXPERTS if experts else 3 * WIDTH * HIDDEN
    each_token = 2 * LAYERS * (4 * WIDTH**2 + mlp) + 4 * all_keys * WIDTH
    return rows * (queries * each_token + logits * 2 * WIDTH * VOCABULARY)


def train_flops(rows, length):
    return 3 * pass_flops(rows, length, logits=length)


def generation_flops(rows, prompt, new, keys=lambda length, queries: length, **how):
    """Prefill's and decode's. The prompt's pass gives the first new token."""
    decode = sum(pass_flops(rows, 1, keys(prompt + done, 1), **how) for done in range(1, new))
    return pass_flops(rows, prompt, keys(prompt, prompt), **how), decode


class Gpt(nn.Module):
    """One layer, written by hand. Its cache is a list, or `own_cache`, or there is none."""

    def __init__(self, context=1000, window=None):
        super().__init__()
        self.context, self.window, self.own_cache = context, window, None
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, idx, targets=None, cache=None):
        query, key, value = self.qkv(self.embedding(idx))[:, None].chunk(3, -1)
        cache = self.own_cache if cache is None else cache
        if cache:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        if cache is not None:
            cache[:] = key, value
        if self.window and idx.shape[1] == 1:
            key, value = key[:, :, -self.window :], value[:, :, -self.window :]
        hidden = F.scaled_dot_product_attention(query, key, value, is_causal=idx.shape[1] > 1)[:, 0]
        if targets is None:
            return self.head(hidden[:, -1])
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, idx, new, cache=None, between=lambda: None):
        """As nanoGPT's, unless there is a cache."""
        for done in range(new):
            is_cached = done and (cache is not None or self.own_cache is not None)
            logits = self(idx[:, -1:] if is_cached else idx[:, -self.context :], cache=cache)
            between()
            idx = torch.cat([idx, torch.multinomial(logits.softmax(-1), 1)], 1)
        return idx


def gpt_flops(rows, queries, keys=None, *, logits=1):
    return rows * (queries * (6 * WIDTH**2 + 4 * (keys or queries) * WIDTH) + logits * 2 * WIDTH * VOCABULARY)
