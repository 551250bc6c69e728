"""The poolings that learn a weight for each tile."""

from typing import TYPE_CHECKING, Any

from uwfmil.heads.pooling.base import Pooling

if TYPE_CHECKING:
    from torch import Tensor, nn


class Attending(Pooling):
    """The paper's pooling: a mean of the tiles, weighted by attention."""

    name = "attention"
    phrase = "pooled by attention"
    has_attention = True
    gated = False

    def layers(self, features: int, hidden: int) -> "dict[str, nn.Module]":
        from uwfmil.heads.layers import Attention

        return {"attention": Attention(features, hidden, self.gated)}

    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, Tensor]":
        attention = head.attention(x, mask)
        vectors = (attention[:, None] @ x).squeeze(1)  # [bags, 1, tiles] @ [bags, tiles, features]
        return vectors, attention


class Gated(Attending):
    """Attention whose hidden layer is multiplied by a learned gate."""

    name = "gated"
    phrase = "pooled by gated attention"
    gated = True


class Transformer(Attending):
    """Attention over tiles that have first seen each other."""

    name = "transformer"
    phrase = "mixed by one transformer block and pooled by attention"
    width_step = 4  # it has four heads

    def width(self, features: int, hidden: int) -> int:
        return hidden

    def layers(self, features: int, hidden: int) -> "dict[str, nn.Module]":
        from uwfmil.heads.layers import Mixer

        return {"mixer": Mixer(features, hidden), **super().layers(hidden, hidden)}

    def pool(self, head: Any, x: "Tensor", mask: "Tensor") -> "tuple[Tensor, Tensor]":
        return super().pool(head, head.mixer(x, mask), mask)
