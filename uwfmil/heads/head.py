"""The multiple-instance head: from a bag of tile features to class outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from uwfmil.encoders.positions import sine_cosine
from uwfmil.heads.settings import HeadSettings


class Pooled(NamedTuple):
    outputs: Tensor  # [bags, outputs]
    vectors: Tensor  # [bags, width], the bag vector z
    attention: Tensor | None  # [bags, tiles]


class Head(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, how: HeadSettings, features: int, outputs: int) -> None:
        super().__init__()
        self.how = how
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        for name, layer in how.pool.layers(features, how.width).items():
            self.add_module(name, layer)
        width = how.pool.width(features, how.width)
        self.norm = nn.Identity() if how.is_ridge else nn.LayerNorm(width)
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
        vectors, attention = self.how.pool.pool(self, x, keep)
        return Pooled(self.classifier(self.norm(vectors)), vectors, attention)

    def evidence(self, x: Tensor, keep: Tensor, usual: Tensor) -> Tensor:
        """[bags, tiles]: each tile's part in how far the highest output is from that of the `usual` bag vector.

        A pooled feature's departure from the usual goes to the tiles that it came from. A ridge head's add up exactly.
        """
        with torch.enable_grad():
            result = self(tracked := x.detach().clone().requires_grad_(), keep)
            slope = torch.autograd.grad(result.outputs.amax(dim=-1).sum(), result.vectors, retain_graph=True)[0]
            by_tile, expected = (
                torch.autograd.grad(result.vectors, tracked, each, retain_graph=True)[0]
                for each in (slope, slope * usual)
            )
        return (by_tile * x - expected).sum(dim=-1)
