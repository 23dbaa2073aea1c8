"""Models in plain torch with seeded weights, and their inputs, for the GPU benchmarks."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

Model = tuple[nn.Module, tuple[Tensor, ...]]


class Encoder(nn.Module):
    """One layer of BERT-base."""

    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second, self.heads = nn.LayerNorm(width), nn.LayerNorm(width), heads

    def forward(self, x: Tensor) -> Tensor:
        layers = self.query, self.key, self.value
        heads = [layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in layers]
        x = self.first(x + self.mix(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.second(x + self.dense(x))


class Bert(nn.Module):
    """BERT-base, to its last hidden state. transformers' own gets a mask under capture that unfuses its attention."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, 768), nn.Parameter(torch.randn(512, 768))
        self.layers = nn.Sequential(nn.LayerNorm(768), *(Encoder() for _ in range(12)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.words(ids) + self.places[: ids.shape[1]])


class RmsNorm(nn.Module):
    """As Llama's reference code writes it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


class Decoder(nn.Module):
    """One layer of Llama: rotary embeddings, grouped heads and a gated feed-forward network."""

    def __init__(self, width: int, size: int, shared: int, hidden: int) -> None:
        super().__init__()
        sizes = [(width, width), (width, shared * size), (width, shared * size), (width, width)]
        sizes += [(width, hidden), (width, hidden), (hidden, width)]
        self.query, self.key, self.value, self.mix, self.gate, self.up, self.down = (
            nn.Linear(*each, bias=False) for each in sizes
        )
        self.first, self.second, self.size = RmsNorm(width), RmsNorm(width), size

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        normed, layers = self.first(x), (self.query, self.key, self.value)
        q, k, v = (layer(normed).unflatten(-1, (-1, self.size)).transpose(1, 2) for layer in layers)
        q, k = (y * cos + torch.cat([-y[..., self.size // 2 :], y[..., : self.size // 2]], -1) * sin for y in (q, k))
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=len(past) == 0, enable_gqa=True)
        normed = self.second(x := x + self.mix(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed)), k, v


class Llama(nn.Module):
    """Four layers of TinyLlama's width. It returns the last token's logits, and each layer's keys and values."""

    LAYERS, WIDTH, SIZE, SHARED, HIDDEN, WORDS, CONTEXT = 4, 2048, 128, 4, 5632, 32000, 1024

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(self.WORDS, self.WIDTH), nn.Linear(self.WIDTH, self.WORDS, bias=False)
        layers = [Decoder(self.WIDTH, self.SIZE, self.SHARED, self.HIDDEN) for _ in range(self.LAYERS)]
        self.layers, self.norm = nn.ModuleList(layers), RmsNorm(self.WIDTH)
        angles = torch.outer(torch.arange(2 * self.CONTEXT), 1e4 ** -(torch.arange(0, self.SIZE, 2) / self.SIZE))
        self.cos, self.sin = (nn.Buffer(wave(angles.repeat(1, 2))) for wave in (torch.cos, torch.sin))

    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        start, x, present = past[0].shape[2] if past else 0, self.words(ids), []
        cos, sin = (table[start : start + ids.shape[1]] for table in (self.cos, self.sin))
        for at, layer in enumerate(self.layers):
            x, *cache = layer(x, cos, sin, past[2 * at : 2 * at + 2])
            present += cache
        return self.head(self.norm(x[:, -1])), *present


def _vision(name: str, batch: int) -> Model:
    """Its batch norms get the statistics of one seeded batch, which keeps the activations within f16's range."""
    import torchvision

    model = torchvision.models.get_model(name).cuda()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
        if isinstance(layer, torchvision.models.resnet.Bottleneck):
            nn.init.constant_(layer.bn3.weight, 0.2)
        if isinstance(layer, nn.Linear) and not layer.weight.any():  # ViT's head starts as zeros
            layer.reset_parameters()
    model(torch.randn(4, 3, 224, 224))
    return model, (torch.randn(batch, 3, 224, 224),)


def _named(name: str, batch: int, tokens: int) -> Model:
    match name:
        case "bert":
            return Bert(), (torch.randint(30522, (batch, tokens)),)
        case "llama_prefill":
            return Llama(), (torch.randint(Llama.WORDS, (1, Llama.CONTEXT)),)
        case "llama_decode":
            past = [torch.randn(1, Llama.SHARED, Llama.CONTEXT, Llama.SIZE) for _ in range(2 * Llama.LAYERS)]
            return Llama(), (torch.randint(Llama.WORDS, (1, 1)), *past)
    return _vision(name, batch)


@torch.no_grad()
def network(name: str, batch: int, tokens: int) -> Model:
    """A model in float16 on the card: `bert`, `llama_prefill`, `llama_decode`, or one of torchvision's."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = _named(name, batch, tokens)
        for layer in model.modules():
            if isinstance(layer, nn.LayerNorm | RmsNorm):  # they start as ones and zeros, which a compiler could drop
                for vector in layer.parameters():
                    vector += 0.05 * torch.randn_like(vector)
    return model.eval().half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
