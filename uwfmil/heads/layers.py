"""The layers that learned poolings are made of."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MIXER_HEADS = 4


class Attention(nn.Module):
    """The attention of Ilse et al. 2018: a weight for each tile. Its score has no bias, which softmax would cancel."""

    def __init__(self, features: int, width: int, gated: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.gate = nn.Linear(features, width) if gated else None
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        hidden = self.hidden(x).tanh()  # [bags, tiles, width]
        if self.gate is not None:
            hidden = hidden * self.gate(x).sigmoid()
        scores = self.score(hidden).squeeze(-1)  # [bags, tiles]
        return scores.masked_fill(~mask, -torch.inf).softmax(dim=-1)


class Mixer(nn.Module):
    """One narrow transformer block, in which the tiles see each other before they are pooled."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(features, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.narrow(x)  # [bags, tiles, width]
        qkv = self.qkv(x).unflatten(-1, (3, MIXER_HEADS, -1))  # [bags, tiles, 3, heads, head width]
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [bags, heads, tiles, head width]
        mixed = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)
