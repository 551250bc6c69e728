"""The poolings that learn a weight for each tile."""

from typing import TYPE_CHECKING, Any

from uwfmil.heads.pooling.base import Pooling

if TYPE_CHECKING:
    from torch import Tensor, nn


class Attending(Pooling):
    name, phrase, has_attention = "attention", "pooled by attention", True
    gated = False

    def layers(self, features: int, hidden: int) -> "dict[str, nn.Module]":
        from uwfmil.heads.layers import Attention

        return {"attention": Attention(features, hidden, self.gated)}

    def pool(self, head: Any, x: "Tensor", keep: "Tensor") -> "tuple[Tensor, Tensor]":
        attention = head.attention(x, keep)
        return (attention[:, None] @ x).squeeze(1), attention


class Gated(Attending):
    name, phrase, gated = "gated", "pooled by gated attention", True


class Transformer(Attending):
    name, phrase = "transformer", "mixed by one transformer block and pooled by attention"
    width_step = 4  # it has four heads

    def width(self, features: int, hidden: int) -> int:
        return hidden

    def layers(self, features: int, hidden: int) -> "dict[str, nn.Module]":
        from uwfmil.heads.layers import Mixer

        return {"mixer": Mixer(features, hidden), **super().layers(hidden, hidden)}

    def pool(self, head: Any, x: "Tensor", keep: "Tensor") -> "tuple[Tensor, Tensor]":
        return super().pool(head, head.mixer(x, keep), keep)
