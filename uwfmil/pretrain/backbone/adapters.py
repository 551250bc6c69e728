"""Which of a start's weights train: all of them, or those of ExPLoRA (Khanna et al., arXiv:2406.10973)."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from uwfmil.core.errors import InputError
from uwfmil.pretrain.settings import Pretraining


class LowRank(nn.Module):
    """LoRA, as a change to a weight that starts at zero. Of a joined query, key and value, it leaves the key alone."""

    def __init__(self, layer: nn.Linear, rank: int, is_joined: bool) -> None:
        super().__init__()
        count, outputs = (2, layer.out_features // 3) if is_joined else (1, layer.out_features)
        bound = layer.in_features**-0.5
        self.down = nn.Parameter(torch.empty(count, rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(count, outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        changes = self.up @ self.down
        if len(changes) == 1:
            return weight + changes[0]
        query, value = changes
        return weight + torch.cat([query, torch.zeros_like(query), value])


def choose_what_trains(vit: Any, settings: Pretraining) -> None:
    if settings.adapt == "lora":
        _explora(vit, settings)
    # Positions were resampled to the tile's size, and no loss reaches a pooling layer.
    for fixed in (vit.pos_embed, getattr(vit, "attn_pool", None)):
        if fixed is not None:
            fixed.requires_grad_(False)


def _explora(vit: Any, settings: Pretraining) -> None:
    if (adapted := len(vit.blocks) - settings.tuned_blocks) < 0:
        raise InputError(
            f"{settings.init} has {len(vit.blocks)} blocks, so tuned_blocks cannot be {settings.tuned_blocks}."
        )
    vit.requires_grad_(False)
    vit.blocks[adapted:].requires_grad_(True)
    for name, module in vit.named_modules():
        if "norm" in name.rpartition(".")[2]:
            module.requires_grad_(True)
    for block in vit.blocks[:adapted]:
        is_joined = block.attn.qkv is not None
        for layer in [block.attn.qkv] if is_joined else [block.attn.q_proj, block.attn.v_proj]:
            register_parametrization(layer, "weight", LowRank(layer, settings.lora_rank, is_joined))


@torch.no_grad()
def merged_state(vit: nn.Module) -> dict[str, Tensor]:
    """The plain model's weights, with each adapter added in."""
    state = {}
    for name, value in vit.state_dict().items():
        layer, is_adapted, part = name.partition(".parametrizations.weight.")
        if not is_adapted:
            state[name] = value
        elif part == "original":
            state[f"{layer}.weight"] = attrgetter(layer)(vit).weight
    return state
