"""A faster `through_blocks` for a loss that reads only some tokens: the others skip the last block's MLP."""

from typing import Any

from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor

from uwfmil.pretrain.backbone.vit import Embedded


def selected_tokens(vit: Any, embedded: Embedded, selected: Tensor) -> Tensor:
    """[selected, width]. It equals `through_blocks(vit, embedded).flatten(0, 1)[selected]`."""
    tokens = embedded.tokens
    *earlier, last = vit.blocks
    for block in earlier:
        tokens = block(tokens, **embedded.block_arguments)
    if type(last) not in (Block, EvaBlock):
        return vit.norm(last(tokens, **embedded.block_arguments).flatten(0, 1)[selected])

    # Every token is still attended to.
    attended = last.attn(last.norm1(tokens), **embedded.block_arguments).flatten(0, 1)[selected]
    tokens = tokens.flatten(0, 1)[selected] + _layer_scale(last, 1, attended)
    tokens = tokens + _layer_scale(last, 2, last.mlp(last.norm2(tokens)))
    return vit.norm(tokens)


def _layer_scale(block: Any, number: int, values: Tensor) -> Tensor:
    """The two kinds of block keep it differently."""
    if type(block) is Block:
        return getattr(block, f"ls{number}")(values)
    scale = getattr(block, f"gamma_{number}")
    return values if scale is None else scale * values
