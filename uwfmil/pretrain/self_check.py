"""Compares the model as it will train, fused and in mixed precision, with its plain form."""

import copy

import torch

from uwfmil.core.messages import say
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.mae import MaskedAutoencoder
from uwfmil.pretrain.ranks import Ranks

LEAST_COSINE = 0.99


@torch.no_grad()
def compare_with_plain(mae: MaskedAutoencoder, shown: int, ranks: Ranks) -> None:
    generator = torch.Generator().manual_seed(0)  # its own, so that the run's random numbers are untouched
    crop = torch.randint(256, (1, TILE, TILE), dtype=torch.uint8, generator=generator).to(ranks.device)
    order = torch.randperm(mae.patches, generator=generator)[None].to(ranks.device)
    plain = copy.deepcopy(mae)
    plain.fuse_attention(False)
    expected = plain.predict(crop, order, shown)[0]
    with ranks.accelerator.autocast():
        found = mae.predict(crop, order, shown)[0]
    if not (alike := torch.cosine_similarity(expected.flatten(), found.flatten(), 0)) > LEAST_COSINE:
        say(f"Warning: the model in {ranks.precision} has a cosine of {alike:.3f} to plain fp32; consider precision.")
