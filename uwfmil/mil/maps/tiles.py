"""Splits a head's score among the features of a bag's tiles."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uwfmil.core.arrays import Array
from uwfmil.heads.head import Head
from uwfmil.mil.model import MilModel

LEAST_SPREAD = 1e-6  # of a score that never varies


class TileParts(NamedTuple):
    """What each feature of each tile does for a score. Both fields are [tiles, features]."""

    parts: Tensor  # they add up to the score, less that of an average example
    slopes: Tensor  # of the score, against the features as the encoder gives them

    def of(self, tiles: slice | list[int]) -> "TileParts":
        return TileParts(self.parts[tiles], self.slopes[tiles])


def split_among_tiles(model: MilModel, x: Tensor, output_weights: Array) -> TileParts:
    """`x` is one embedded bag, [1, tiles, features]. The score is the outputs' weighted sum, over its usual spread.

    For a linear head the split is exact. Any other is made linear at this bag, by holding its attention and its norm's
    scale as they are. What that leaves unexplained goes to the tiles by their attention, or else evenly.
    """
    head = model.head
    weights = torch.tensor(output_weights / _spread(model, output_weights), dtype=torch.float32, device=x.device)
    x = x.detach().requires_grad_()
    mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    with torch.enable_grad(), _held_linear(head):
        outputs, vectors, attention = head(x, mask)
        score = outputs[0] @ weights
    vector_slopes, slopes = torch.autograd.grad(score, [vectors, x], retain_graph=True)

    parts = slopes * x.detach()
    average_score: Tensor | float = 0.0
    if model.mean_vector is not None:
        # Each pooled feature's mean is taken from the tiles that the feature came from.
        mean_vector = torch.from_numpy(model.mean_vector).to(x.device)
        parts -= torch.autograd.grad(vectors, x, vector_slopes * mean_vector)[0]
        average_score = head.classifier(head.norm(mean_vector)) @ weights
    elif model.output_mean is not None:
        average_score = torch.from_numpy(model.output_mean).to(x.device) @ weights

    unexplained = (score - average_score - parts.sum()).detach()
    shares = mask / mask.sum() if attention is None else attention
    parts += unexplained * shares[..., None] / x.shape[-1]
    if head.settings.standardise:
        slopes = slopes / head.spread
    return TileParts(parts[0], slopes[0])


def _spread(model: MilModel, output_weights: Array) -> float:
    """The score's standard deviation on held-out examples."""
    if model.output_covariance is None:
        return 1.0
    variance = float(output_weights @ model.output_covariance @ output_weights)
    return max(variance, LEAST_SPREAD**2) ** 0.5


def _held_linear(head: Head) -> ExitStack:
    """Within it the head gives the same outputs, but no gradient passes through its attention or its norm's scale.

    A norm undoes any scaling of its input, so by its true gradient the parts of every bag would add up to zero.
    """

    def with_scale_held(norm: nn.LayerNorm, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        centred = inputs[0] - inputs[0].mean(dim=-1, keepdim=True)
        scale = (centred.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()
        return centred / scale.detach() * norm.weight + norm.bias

    hooks = ExitStack()
    if isinstance(head.norm, nn.LayerNorm):
        hooks.enter_context(head.norm.register_forward_hook(with_scale_held))
    if head.settings.pool.has_attention:
        attention = head.get_submodule("attention")
        hooks.enter_context(attention.register_forward_hook(lambda _module, _inputs, weights: weights.detach()))
    return hooks
