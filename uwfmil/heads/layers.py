"""The layers that learned poolings are made of."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Ilse et al. 2018. The score has no bias, which the softmax would cancel."""

    def __init__(self, features: int, width: int, gated: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.gate = nn.Linear(features, width) if gated else None
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        hidden = self.hidden(x).tanh()
        if self.gate is not None:
            hidden = hidden * self.gate(x).sigmoid()
        return self.score(hidden).squeeze(-1).masked_fill(~keep, -torch.inf).softmax(dim=-1)


class Mixer(nn.Module):
    """One narrow transformer block, in which the tiles see each other before they are pooled."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(features, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        x = self.narrow(x)
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)  # each [bags, heads, tiles, width / 4]
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2))
        return x + self.mlp(x)
