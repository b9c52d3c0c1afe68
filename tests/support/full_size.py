"""ResNet-50 and Llama-3-8B at their real sizes, for the meta device. Each returns its loss."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, VOCAB = 4096, 14336, 32, 32, 8, 128256  # Llama-3-8B's
HEAD = WIDTH // HEADS


def convolution(source, target, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(source, target, size, stride, size // 2, bias=False), nn.BatchNorm2d(target)
    )


class Bottleneck(nn.Module):
    def __init__(self, source, width, stride):
        super().__init__()
        self.narrow, self.middle = convolution(source, width, 1), convolution(width, width, 3, stride)
        self.wide = convolution(width, 4 * width, 1)
        self.shortcut = nn.Identity() if source == 4 * width else convolution(source, 4 * width, 1, stride)

    def forward(self, x):
        return self.wide(self.middle(self.narrow(x).relu_()).relu_()).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    """Version 1.5, which strides in the 3x3 convolutions."""

    def __init__(self):
        super().__init__()
        layers, source = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
        for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(blocks):
                layers.append(Bottleneck(source, width, 2 if width > 64 and not block else 1))
                source = 4 * width
        self.body, self.head = nn.Sequential(*layers), nn.Linear(source, 1000)

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class LlamaLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        y = self.before_attention(x)
        q, k, v = (each(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.layers, self.norm = nn.ModuleList(LlamaLayer() for _ in range(LAYERS)), nn.RMSNorm(WIDTH)
        self.register_buffer("angles", torch.empty(length, HEAD // 2))

    def forward(self, input_ids, labels):
        x, cos, sin = self.embedding(input_ids), self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), labels.flatten())


def huggingface_llama(length):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCAB,
    }
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, max_position_embeddings=length))
