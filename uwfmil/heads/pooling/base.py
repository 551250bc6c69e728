"""What a head asks of a way to pool a bag. Settings are checked against these, so they import torch late."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor, nn


class Pooling(ABC):
    """A way to make one vector of a bag's tiles."""

    name: ClassVar[str]
    phrase: ClassVar[str]  # for Methods: "The features were ..."
    has_attention: ClassVar[bool] = False
    whole_image: ClassVar[bool] = False  # the bag is one tile, of the whole image
    width_step: ClassVar[int] = 1  # head.width must be a multiple of this

    @property
    def shows(self) -> str:
        """What its heatmaps are of; empty where a bag has one tile."""
        if self.has_attention:
            return "attention"
        if self.whole_image:
            return ""
        return "evidence"

    def width(self, features: int, hidden: int) -> int:
        """The length of the bag vector. `hidden` is head.width."""
        return features

    def layers(self, features: int, hidden: int) -> "dict[str, nn.Module]":
        """The layers that it learns. The head keeps them under these names."""
        return {}

    @abstractmethod
    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, Tensor | None]":
        """[bags, tiles, features] to [bags, width], and any attention as [bags, tiles]."""
