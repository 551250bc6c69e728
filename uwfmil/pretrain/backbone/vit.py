"""A timm ViT's forward pass in parts, so that a method can leave patches out, hide them, or show a smaller view.

It suits timm's VisionTransformer, and its Eva, which has rotary positions. A start is checked against it.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.encoders.weights import TILE


class Embedded(NamedTuple):
    tokens: Tensor  # [views, prefix + patches, width]
    rope: Tensor | None  # the patches' rotary positions


def patch_size(vit: Any) -> int:
    return vit.patch_embed.patch_size[0]


def patchify(views: Tensor, size: int) -> Tensor:
    """[views, channels, height, width] to [views, patches, channels, pixels]."""
    return views.unfold(2, size, size).unfold(3, size, size).flatten(4).flatten(2, 3).transpose(1, 2)


def embed_patches(vit: Any, patches: Tensor) -> Tensor:
    """Normalised [views, patches, channels, pixels] to [views, patches, width]. Grey stands for every colour."""
    stem = vit.patch_embed.proj
    pixels = patches.expand(-1, -1, stem.in_channels, -1).flatten(2)
    return vit.patch_embed.norm(F.linear(pixels, stem.weight.flatten(1), stem.bias))


def with_places(vit: Any, x: Tensor, visible: Tensor | None = None) -> Embedded:
    """Adds positions and prefix tokens. `x` is a whole square view, or the `visible` patches of a tile."""
    whole = TILE // patch_size(vit)
    side = math.isqrt(x.shape[1]) if visible is None else whole
    tokens = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
    prefix = torch.cat(tokens, dim=1) if tokens else x[:1, :0]
    if vit.pos_embed is not None:
        positions = resample_abs_pos_embed(vit.pos_embed[:, -(whole**2) :], [side, side], num_prefix_tokens=0)
        x = x + (positions if visible is None else positions[0][visible])
        if not vit.no_embed_class:
            prefix = prefix + vit.pos_embed[:, : -(whole**2)]
    rope = _rotations(vit.rope, side, x.device) if getattr(vit, "rope", None) else None
    if rope is not None and visible is not None:
        rope = rope[visible][:, None]  # the same for every head
    return Embedded(vit.norm_pre(torch.cat([prefix.expand(len(x), -1, -1), x], dim=1)), rope)


@cache
def _rotations(rope: Any, side: int, device: torch.device) -> Tensor:
    """timm works DINOv3's out on the host at each call, which a CUDA graph cannot record."""
    return rope.get_embed(shape=(side, side)).to(device)


def through_blocks(vit: Any, embedded: Embedded, wanted: Tensor | None = None) -> Tensor:
    """[views, tokens, width]; or [wanted, width], where those are numbers of tokens counted through all the views."""
    x, extra = embedded.tokens, {} if embedded.rope is None else {"rope": embedded.rope}
    for block in vit.blocks[:-1]:
        x = block(x, **extra)
    last = vit.blocks[-1]
    return vit.norm(last(x, **extra) if wanted is None else _for_some(last, x, wanted, extra))


def _for_some(block: Any, x: Tensor, wanted: Tensor, extra: dict[str, Tensor]) -> Tensor:
    """Every token is attended to, and only the wanted ones go on through the MLP."""
    if type(block) not in (Block, EvaBlock):
        return block(x, **extra).flatten(0, 1)[wanted]
    attended = block.attn(block.norm1(x), **extra).flatten(0, 1)[wanted]
    x = x.flatten(0, 1)[wanted] + _scaled(block, 1, attended)
    return x + _scaled(block, 2, block.mlp(block.norm2(x)))


def _scaled(block: Any, number: int, x: Tensor) -> Tensor:
    """Layer scale, which the two kinds of block keep differently."""
    if type(block) is Block:
        return getattr(block, f"ls{number}")(x)
    scale = getattr(block, f"gamma_{number}")
    return x if scale is None else scale * x


def fuse_attention(module: nn.Module, fused: bool) -> None:
    for each in module.modules():
        if hasattr(each, "fused_attn"):
            each.fused_attn = fused  # type: ignore[assignment]
