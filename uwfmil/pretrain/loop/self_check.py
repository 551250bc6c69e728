"""Compares the encoder as it will train, fused and in mixed precision, with its plain form."""

import torch

from uwfmil.core.messages import say
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.backbone.vit import fuse_attention
from uwfmil.pretrain.methods.pretext import Pretext
from uwfmil.pretrain.ranks import Ranks

LEAST_COSINE = 0.99


@torch.no_grad()
def compare_with_plain(pretext: Pretext, ranks: Ranks) -> None:
    generator = torch.Generator().manual_seed(0)  # its own, so that the run's random numbers are untouched
    tile = torch.randint(256, (1, 1, TILE, TILE), dtype=torch.uint8, generator=generator).to(ranks.device)
    fuse_attention(pretext, False)
    expected = pretext.tokens(tile)
    pretext.suit_attention_to(ranks.device, ranks.precision)
    with ranks.accelerator.autocast():
        found = pretext.tokens(tile).float()
    if not (alike := torch.cosine_similarity(expected.flatten(), found.flatten(), 0)) > LEAST_COSINE:
        say(f"Warning: the model in {ranks.precision} has a cosine of {alike:.3f} to plain fp32; consider precision.")
