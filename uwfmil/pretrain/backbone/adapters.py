"""Chooses which of a start's weights train: all of them, or those of ExPLoRA (Khanna et al., arXiv:2406.10973)."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from uwfmil.core.errors import InputError
from uwfmil.pretrain.settings import Pretraining


class LowRank(nn.Module):
    """A LoRA adapter: a low-rank change to a weight, which starts at zero.

    On a layer that joins query, key and value, it has one change for the query and one for the value.
    """

    def __init__(self, layer: nn.Linear, rank: int, is_qkv: bool) -> None:
        super().__init__()
        changes = 1
        outputs = layer.out_features
        if is_qkv:
            changes = 2
            outputs = layer.out_features // 3
        bound = layer.in_features**-0.5
        self.down = nn.Parameter(torch.empty(changes, rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(changes, outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        changes = self.up @ self.down  # [changes, outputs, inputs]
        if len(changes) == 1:
            return weight + changes[0]
        query, value = changes
        return weight + torch.cat([query, torch.zeros_like(query), value])


def choose_what_trains(vit: Any, settings: Pretraining) -> None:
    if settings.adapt == "lora":
        _apply_explora(vit, settings)
    # The positions were resampled to the tile's size, and no loss reaches a pooling layer.
    for frozen in (vit.pos_embed, getattr(vit, "attn_pool", None)):
        if frozen is not None:
            frozen.requires_grad_(False)


def _apply_explora(vit: Any, settings: Pretraining) -> None:
    """The last blocks and every norm train. The other blocks get adapters on their query and value."""
    first_tuned = len(vit.blocks) - settings.tuned_blocks
    if first_tuned < 0:
        raise InputError(
            f"{settings.init} has {len(vit.blocks)} blocks, so tuned_blocks cannot be {settings.tuned_blocks}."
        )
    vit.requires_grad_(False)
    vit.blocks[first_tuned:].requires_grad_(True)
    for name, module in vit.named_modules():
        if "norm" in name.rpartition(".")[2]:
            module.requires_grad_(True)
    for block in vit.blocks[:first_tuned]:
        has_qkv = block.attn.qkv is not None
        layers = [block.attn.qkv] if has_qkv else [block.attn.q_proj, block.attn.v_proj]
        for layer in layers:
            register_parametrization(layer, "weight", LowRank(layer, settings.lora_rank, has_qkv))


@torch.no_grad()
def merged_state(vit: nn.Module) -> dict[str, Tensor]:
    """The weights of the plain model, with each adapter added in."""
    state = {}
    for name, value in vit.state_dict().items():
        layer, is_adapted, part = name.partition(".parametrizations.weight.")
        if not is_adapted:
            state[name] = value
        elif part == "original":
            state[f"{layer}.weight"] = attrgetter(layer)(vit).weight
    return state
