"""A speed-up of the forward pass: fused attention. It is used only if it gives what plain attention gives."""

import torch
from torch import Tensor

from uwfmil.core.messages import say
from uwfmil.encoders.attention import fuse_attention
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.methods.pretext import Pretext
from uwfmil.pretrain.ranks import Ranks

MIN_COSINE = 0.99


@torch.no_grad()
def choose_attention(pretext: Pretext, ranks: Ranks) -> None:
    """Compares the encoder as it will train, in the run's precision, with its plain form in fp32."""
    generator = torch.Generator().manual_seed(0)  # its own, so that the run's random numbers are untouched
    tile = torch.randint(256, (1, 1, TILE, TILE), dtype=torch.uint8, generator=generator).to(ranks.device)
    fuse_attention(pretext, False)
    expected = pretext.tokens(tile).flatten()

    def cosine_to_plain() -> Tensor:
        with ranks.accelerator.autocast():
            found = pretext.tokens(tile).float().flatten()
        return torch.cosine_similarity(expected, found, dim=0)

    pretext.suit_attention_to(ranks.device, ranks.precision)
    cosine = cosine_to_plain()
    if cosine > MIN_COSINE:
        return

    fuse_attention(pretext, False)
    if cosine_to_plain() > MIN_COSINE:
        say(f"Fused attention has a cosine of {cosine:.3f} to plain fp32 here, so the run does without it.")
        return
    pretext.suit_attention_to(ranks.device, ranks.precision)
    say(f"Warning: the model in {ranks.precision} has a cosine of {cosine:.3f} to plain fp32; see `precision`.")
