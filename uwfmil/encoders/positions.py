"""The fixed 2-D sine-cosine position embedding."""

import torch
from torch import Tensor


def sine_cosine(positions: Tensor, width: int) -> Tensor:
    """[..., 2] columns and rows to [..., width]. Each gets half, and any width left over is zero."""
    quarter = width // 4
    frequencies = 10_000.0 ** (-torch.arange(quarter, device=positions.device) / quarter)
    angles = positions[..., None].float() * frequencies  # [..., 2, quarter]
    embedding = torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)  # [..., 4 * quarter]
    return torch.nn.functional.pad(embedding, (0, width - 4 * quarter))


def grid_embedding(side: int, width: int) -> Tensor:
    """[1, 1 + side², width]: zero for the CLS token, then the patches row by row."""
    index = torch.arange(side * side)
    positions = torch.stack([index % side, index // side], dim=1)  # [patches, 2]
    cls = torch.zeros(1, width)
    return torch.cat([cls, sine_cosine(positions, width)])[None]
