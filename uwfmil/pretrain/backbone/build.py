"""Makes the encoder that a run trains: a new ViT, or a copy of the encoder that it starts from."""

from typing import Any, NamedTuple

import torch
from torch import nn

from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.encoders.network import Network
from uwfmil.encoders.sources.pretrained import create_vit
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.migrations.pretraining import first_format_start
from uwfmil.pretrain.backbone.conversion import as_timm
from uwfmil.pretrain.backbone.vit import embed_patches, patch_size, patchify, through_blocks, with_positions

MIN_COSINE = 0.9999  # of each token, between a start and its copy
# What converting or running a network can raise when it is not a plain ViT.
NOT_A_VIT = (AssertionError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError)


class Size(NamedTuple):
    """One value of the `model` setting."""

    architecture: str  # timm's name
    arguments: dict[str, int]  # that differ from that architecture's
    decoder_width: int
    decoder_depth: int


SIZES = {
    "tiny": Size("vit_tiny_patch16_224", {"embed_dim": 96, "depth": 4}, 64, 1),
    "small": Size("vit_small_patch16_224", {}, 512, 8),
    "base": Size("vit_base_patch16_224", {}, 512, 8),
    "large": Size("vit_large_patch16_224", {}, 512, 8),
}


class Backbone(NamedTuple):
    """A timm ViT that is ready to train."""

    vit: Any
    recipe: Json  # what the exported file says of it: how to create, feed and pool it
    channels: int  # of the images that it trains on
    is_new: bool  # its weights are random


def new_backbone(model: str, channels: int, pooling: str) -> Backbone:
    size = SIZES[model]
    recipe = {
        "architecture": size.architecture,
        "arguments": {"in_chans": channels, "num_classes": 0, **size.arguments},
        "pooling": pooling,
        "input": {"tile": TILE, "channels": channels, "mean": 0.5, "std": 0.5},
    }
    return Backbone(create_vit(recipe), recipe, channels, is_new=True)


def backbone_from(start: Weights, channels: int, first_format: bool = False) -> Backbone:
    """A copy of `start`, for images with so many channels. `first_format` resumes a run of that checkpoint format."""
    network = load_network(start)
    pooling = start.pooling or network.pooling
    try:
        vit, recipe = _timm_copy(network)
        is_faithful = _gives_same_output(vit, network, pooling)
    except NOT_A_VIT:
        is_faithful = False
    if not is_faithful:
        raise InputError(
            f"{start.name} is not a ViT that can be adapted on {TILE} px crops; --init takes one with plain blocks, "
            "and fixed, learnt or rotary positions, like vit-b-dinov3 or hf:facebook/dinov2-small."
        )
    own_channels = recipe["arguments"]["in_chans"]
    if channels > own_channels:
        raise InputError(f"{start.name} takes one channel, and these shards are in colour; use grey ones.")

    recipe["pooling"] = pooling
    recipe["input"] = {"tile": TILE, "channels": own_channels, "mean": None, "std": None}
    if network.normalisation:
        mean, std = network.normalisation
        recipe["input"] |= {"mean": list(mean), "std": list(std)}
    if first_format:
        stem = vit.patch_embed.proj
        recipe, weight = first_format_start(recipe, stem.weight.detach())
        stem.weight = nn.Parameter(weight)
        stem.in_channels = weight.shape[1]
    return Backbone(vit, recipe, channels, is_new=False)


def _timm_copy(network: Network) -> tuple[Any, Json]:
    """The copy, and the recipe that creates it."""
    converted = as_timm(network)
    epsilon = next(module.eps for module in network.blocks[0].modules() if hasattr(module, "eps"))
    recipe: Json = {"architecture": converted.architecture, "arguments": converted.arguments, "epsilon": epsilon}
    vit = create_vit(recipe)
    vit.load_state_dict(converted.state)
    return vit, recipe


@torch.no_grad()
def _gives_same_output(vit: Any, network: Network, pooling: str) -> bool:
    """Whether the copy, run as training will run it, gives what the start gives."""
    shape = (1, vit.patch_embed.proj.in_channels, TILE, TILE)
    tile = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    patches = embed_patches(vit, patchify(tile, patch_size(vit)))
    found = through_blocks(vit, with_positions(vit, patches))
    expected = network.run(network.module, tile)
    if pooling == "own" and network.own_pool:
        found = vit.forward_head(found, pre_logits=True)
        expected = network.own_pool(expected)
    if found.shape != expected.shape:
        return False
    return bool(torch.cosine_similarity(found, expected, dim=-1).min() > MIN_COSINE)
