"""The poolings that learn nothing."""

import math
from typing import TYPE_CHECKING, Any

from uwfmil.heads.pooling.base import Pooling

if TYPE_CHECKING:
    from torch import Tensor


class Mean(Pooling):
    """Each feature's mean over the tiles."""

    name = "mean"
    phrase = "averaged"

    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, None]":
        return (x * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True), None


class Whole(Mean):
    """No pooling: the whole image is the only tile."""

    name = "global"
    phrase = "used as they were"
    whole_image = True


class Max(Pooling):
    """Each feature's maximum over the tiles."""

    name = "max"
    phrase = "pooled by their maximum"

    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, None]":
        return x.masked_fill(~mask[..., None], -math.inf).amax(dim=1), None


class MeanMax(Pooling):
    """The mean and the maximum, side by side."""

    name = "mean-max"
    phrase = "pooled by their mean and maximum"

    def width(self, features: int, hidden: int) -> int:
        return 2 * features

    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, None]":
        import torch

        mean, _ = Mean().pool(head, x, mask)
        maximum, _ = Max().pool(head, x, mask)
        return torch.cat([mean, maximum], dim=1), None
