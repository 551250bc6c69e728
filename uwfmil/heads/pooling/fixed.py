"""The poolings that learn nothing."""

import math
from typing import TYPE_CHECKING, Any

from uwfmil.heads.pooling.base import Pooling

if TYPE_CHECKING:
    from torch import Tensor


class Mean(Pooling):
    name, phrase = "mean", "averaged"

    def pool(self, head: Any, x: "Tensor", keep: "Tensor") -> "tuple[Tensor, None]":
        return (x * keep[..., None]).sum(dim=1) / keep.sum(dim=1, keepdim=True), None


class Whole(Mean):
    name, phrase, whole_image = "global", "used as they were", True


class Max(Pooling):
    name, phrase = "max", "pooled by their maximum"

    def pool(self, head: Any, x: "Tensor", keep: "Tensor") -> "tuple[Tensor, None]":
        return x.masked_fill(~keep[..., None], -math.inf).amax(dim=1), None


class MeanMax(Pooling):
    name, phrase = "mean-max", "pooled by their mean and maximum"

    def width(self, features: int, hidden: int) -> int:
        return 2 * features

    def pool(self, head: Any, x: "Tensor", keep: "Tensor") -> "tuple[Tensor, None]":
        import torch

        return torch.cat([part.pool(head, x, keep)[0] for part in (Mean(), Max())], dim=1), None
