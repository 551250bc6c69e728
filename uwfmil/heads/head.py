"""The multiple-instance head: from a bag of tile features to one prediction's outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from uwfmil.encoders.positions import sine_cosine
from uwfmil.heads.settings import HeadSettings

GRID_LIMIT = 4096  # more columns or rows than any grid has, so that a position can be packed into one number


class Pooled(NamedTuple):
    """What a head gives for a batch of bags."""

    outputs: Tensor  # [bags, outputs]
    vectors: Tensor  # [bags, width]: the bag vector, z in the paper
    attention: Tensor | None  # [bags, tiles]


class Head(nn.Module):
    """A pooling, which makes one vector of a bag's tiles, and a linear layer on that vector."""

    centre: Tensor  # [features]: with `spread`, what head.standardise standardises by
    spread: Tensor

    def __init__(self, settings: HeadSettings, features: int, outputs: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        for name, layer in settings.pool.layers(features, settings.width).items():
            self.add_module(name, layer)
        width = settings.pool.width(features, settings.width)
        # A closed-form solver can fit only a linear layer.
        self.norm = nn.LayerNorm(width) if settings.solver.uses_gradients else nn.Identity()
        self.classifier = nn.Linear(width, outputs)

    def embed(self, features: Tensor, positions: Tensor) -> Tensor:
        """Standardises the features [..., features], and adds the embedding of their grid positions [..., 2].

        Nothing here is learned, so frozen features need to go through it only once.
        """
        if self.settings.standardise:
            features = (features - self.centre) / self.spread
        if self.settings.position:
            embedding = _position_embedding(positions, features.shape[-1])
            features = torch.add(features, embedding, alpha=self.settings.position)
        return features

    def forward(self, x: Tensor, mask: Tensor) -> Pooled:
        """x is [bags, tiles, features], from `embed`. mask is [bags, tiles], and false for padding."""
        vectors, attention = self.settings.pool.pool(self, x, mask)
        outputs = self.classifier(self.norm(vectors))
        return Pooled(outputs, vectors, attention)

    def evidence(self, x: Tensor, mask: Tensor, mean_vector: Tensor) -> Tensor:
        """[bags, tiles]: each tile's part in how far the highest output is from that of the mean bag vector.

        A pooled feature's departure from its mean goes to the tiles that it came from.
        For a linear head, the parts add up exactly.
        """
        with torch.enable_grad():
            tracked = x.detach().clone().requires_grad_()
            outputs, vectors, _ = self(tracked, mask)
            highest = outputs.amax(dim=-1).sum()
            (slope,) = torch.autograd.grad(highest, vectors, retain_graph=True)  # [bags, width]
            (tile_slope,) = torch.autograd.grad(vectors, tracked, slope, retain_graph=True)  # like x
            (share_of_mean,) = torch.autograd.grad(vectors, tracked, slope * mean_vector)  # like x
        return (tile_slope * x - share_of_mean).sum(dim=-1)


def _position_embedding(positions: Tensor, width: int) -> Tensor:
    """It is computed once for each distinct position: a grid has few, and a sine for every tile is slow."""
    if torch.compiler.is_compiling():  # for ONNX, where a shape should not depend on values
        return sine_cosine(positions, width)
    packed = positions[..., 0] * GRID_LIMIT + positions[..., 1]
    distinct, index = packed.unique(return_inverse=True)
    unpacked = torch.stack([distinct // GRID_LIMIT, distinct % GRID_LIMIT], dim=-1)
    return sine_cosine(unpacked, width)[index]
