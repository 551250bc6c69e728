"""The multiple-instance head: from a bag of tile features to class outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core import settings
from uwfmil.models.positions import sine_cosine


class Pooled(NamedTuple):
    outputs: Tensor  # [bags, outputs]
    vectors: Tensor  # [bags, width], the bag vector z
    attention: Tensor | None  # [bags, tiles]


def output_count(how: settings.Head, task: str, classes: int) -> int:
    return 1 if task == "binary" or is_ordinal(how, task) else classes


def is_ordinal(how: settings.Head, task: str) -> bool:
    """Whether the head regresses one score on the class number."""
    return (how.objective == "ridge" and task != "multiclass") or (how.objective == "ordinal" and task == "graded")


class Attention(nn.Module):
    """Ilse et al. 2018. The score has no bias, which the softmax would cancel."""

    def __init__(self, features: int, width: int, gated: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.gate = nn.Linear(features, width) if gated else None
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        hidden = self.hidden(x).tanh()
        if self.gate is not None:
            hidden = hidden * self.gate(x).sigmoid()
        return self.score(hidden).squeeze(-1).masked_fill(~keep, -torch.inf).softmax(dim=-1)


class Mixer(nn.Module):
    """One narrow transformer block, in which the tiles see each other before they are pooled."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(features, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        x = self.narrow(x)
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)  # each [bags, heads, tiles, width / 4]
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Head(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, how: settings.Head, features: int, outputs: int) -> None:
        super().__init__()
        self.how = how
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.mixer = Mixer(features, how.width) if how.pooling == "transformer" else None
        width = {"transformer": how.width, "mean-max": 2 * features}.get(how.pooling, features)
        learned = how.pooling in ("attention", "gated", "transformer")
        self.attention = Attention(width, how.width, how.pooling == "gated") if learned else None
        self.norm = nn.Identity() if how.objective == "ridge" else nn.LayerNorm(width)
        self.classifier = nn.Linear(width, outputs)

    def placed(self, features: Tensor, places: Tensor) -> Tensor:
        """The part with nothing to learn, which frozen features go through only once."""
        if self.how.standardise:
            features = (features - self.centre) / self.spread
        if self.how.position:
            # Looked up: a grid has few places, and a sine for every number of every bag is slow.
            distinct, which = (places[..., 0] * 4096 + places[..., 1]).unique(return_inverse=True)
            table = sine_cosine(torch.stack([distinct // 4096, distinct % 4096], dim=-1), features.shape[-1])
            features = torch.add(features, table[which], alpha=self.how.position)
        return features

    def forward(self, x: Tensor, keep: Tensor) -> Pooled:
        """x is [bags, tiles, features]; keep is [bags, tiles], false for padding and dropped tiles."""
        if self.mixer is not None:
            x = self.mixer(x, keep)
        attention = None if self.attention is None else self.attention(x, keep)
        vectors = self._plain_pool(x, keep) if attention is None else (attention[:, None] @ x).squeeze(1)
        return Pooled(self.classifier(self.norm(vectors)), vectors, attention)

    def _plain_pool(self, x: Tensor, keep: Tensor) -> Tensor:
        parts = []
        if self.how.pooling != "max":
            parts.append((x * keep[..., None]).sum(dim=1) / keep.sum(dim=1, keepdim=True))
        if self.how.pooling in ("max", "mean-max"):
            parts.append(x.masked_fill(~keep[..., None], -torch.inf).amax(dim=1))
        return torch.cat(parts, dim=1)
