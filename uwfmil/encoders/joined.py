"""Several frozen encoders as one, whose features lie side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.feature_blocks import joined_blocks
from uwfmil.encoders.weights import JOINED


class JoinedEncoder(Encoder):
    """It has no network of its own. Its pooling is `JOINED`, which stands for each member's own."""

    def __init__(self, name: str, members: Sequence[Encoder]) -> None:
        self.name = name
        self.members = members
        self.pooling = JOINED
        self.device = members[0].device
        self.dtype = min((member.dtype for member in members), key=lambda dtype: torch.finfo(dtype).max)
        self.feature_blocks = joined_blocks([member.feature_blocks for member in members])

    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        outputs = []
        for member in self.members:
            own = member(tiles)
            if member.pooling in own:
                own[JOINED] = own[member.pooling]
            outputs.append(own)
        shared_kinds = [kind for kind in outputs[0] if all(kind in own for own in outputs)]
        return {kind: torch.cat([own[kind] for own in outputs], dim=1) for kind in shared_kinds}
