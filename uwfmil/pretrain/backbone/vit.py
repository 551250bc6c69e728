"""A timm ViT's forward pass in parts, so that a method can leave patches out, hide them, or show a smaller view.

It suits timm's VisionTransformer, and its Eva, which has rotary positions. A copied start is checked against it.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor
from torch.nn import functional as F

from uwfmil.encoders.weights import TILE


class Embedded(NamedTuple):
    """The input of a ViT's first block."""

    tokens: Tensor  # [views, prefix + patches, width]. The prefix is the class token and the registers
    block_arguments: dict[str, Tensor]  # the patches' rotary positions, if the ViT has them


def patch_size(vit: Any) -> int:
    return vit.patch_embed.patch_size[0]


def patchify(views: Tensor, size: int) -> Tensor:
    """[views, channels, height, width] to [views, patches, channels, pixels]."""
    grid = views.unfold(2, size, size).unfold(3, size, size)  # [views, channels, rows, columns, size, size]
    return grid.flatten(4).flatten(2, 3).transpose(1, 2)


def embed_patches(vit: Any, patches: Tensor) -> Tensor:
    """Normalised [views, patches, channels, pixels] to [views, patches, width]. Grey is repeated for each colour."""
    stem = vit.patch_embed.proj
    pixels = patches.expand(-1, -1, stem.in_channels, -1).flatten(2)
    return vit.patch_embed.norm(F.linear(pixels, stem.weight.flatten(1), stem.bias))


def with_positions(vit: Any, patches: Tensor, visible: Tensor | None = None) -> Embedded:
    """Adds positions and the prefix tokens to [views, patches, width].

    The patches are those of a whole square view, or else those of a tile that `visible` [views, patches] numbers.
    """
    tile_side = TILE // patch_size(vit)
    side = math.isqrt(patches.shape[1]) if visible is None else tile_side

    prefix_tokens = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
    prefix = torch.cat(prefix_tokens, dim=1) if prefix_tokens else patches[:1, :0]  # [1, prefix, width]

    if vit.pos_embed is not None:
        prefix_positions = vit.pos_embed[:, : -(tile_side**2)]
        positions = resample_abs_pos_embed(vit.pos_embed[:, -(tile_side**2) :], [side, side], num_prefix_tokens=0)
        if visible is not None:
            positions = positions[0][visible]
        patches = patches + positions
        if not vit.no_embed_class:
            prefix = prefix + prefix_positions

    block_arguments = {}
    if getattr(vit, "rope", None):
        rotations = _rotations(vit.rope, side, patches.device)
        if visible is not None:
            rotations = rotations[visible][:, None]  # the same for every head
        block_arguments["rope"] = rotations

    tokens = torch.cat([prefix.expand(len(patches), -1, -1), patches], dim=1)
    return Embedded(vit.norm_pre(tokens), block_arguments)


@cache
def _rotations(rope: Any, side: int, device: torch.device) -> Tensor:
    """timm works DINOv3's out on the host at each call, which a CUDA graph cannot record."""
    return rope.get_embed(shape=(side, side)).to(device)


def through_blocks(vit: Any, embedded: Embedded) -> Tensor:
    """The output tokens: [views, prefix + patches, width]."""
    tokens = embedded.tokens
    for block in vit.blocks:
        tokens = block(tokens, **embedded.block_arguments)
    return vit.norm(tokens)
