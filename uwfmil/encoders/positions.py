"""The fixed 2-D sine-cosine position embedding."""

import torch
from torch import Tensor


def sine_cosine(places: Tensor, width: int) -> Tensor:
    """[..., 2] columns and rows to [..., width]. Each gets half, and any width left over is zero."""
    quarter = width // 4
    frequencies = 10_000.0 ** (-torch.arange(quarter, device=places.device) / quarter)
    angles = places[..., None].float() * frequencies  # [..., 2, quarter]
    embedding = torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)
    return torch.nn.functional.pad(embedding, (0, width - 4 * quarter))


def grid_embedding(side: int, width: int) -> Tensor:
    """[1, 1 + side², width]: zero for the CLS token, then the patches row by row."""
    index = torch.arange(side * side)
    patches = sine_cosine(torch.stack([index % side, index // side], dim=1), width)
    return torch.cat([torch.zeros(1, width), patches])[None]
