"""The encoder that a run trains: a new ViT, or a copy of its start."""

from typing import Any, NamedTuple

import torch
from torch import nn

from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.encoders.network import Network
from uwfmil.encoders.sources.pretrained import create_vit
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.pretrain.backbone.conversion import as_timm
from uwfmil.pretrain.backbone.vit import embed_patches, patch_size, patchify, through_blocks, with_places

LEAST_COSINE = 0.9999  # of each token, between a start and its copy


class Size(NamedTuple):
    architecture: str
    changes: dict[str, int]
    decoder_width: int
    decoder_depth: int


SIZES = {
    "tiny": Size("vit_tiny_patch16_224", {"embed_dim": 96, "depth": 4}, 64, 1),
    "small": Size("vit_small_patch16_224", {}, 512, 8),
    "base": Size("vit_base_patch16_224", {}, 512, 8),
    "large": Size("vit_large_patch16_224", {}, 512, 8),
}


class Backbone(NamedTuple):
    vit: Any
    recipe: Json  # what the exported file says of it: how to create, feed and pool it
    channels: int  # of the images that it trains on
    is_new: bool


def _input(channels: int, mean: Any = 0.5, std: Any = 0.5) -> Json:
    return {"tile": TILE, "channels": channels, "mean": mean, "std": std}


def new_backbone(model: str, channels: int, pooling: str) -> Backbone:
    size = SIZES[model]
    arguments = {"in_chans": channels, "num_classes": 0, **size.changes}
    recipe = {"architecture": size.architecture, "arguments": arguments, "pooling": pooling, "input": _input(channels)}
    return Backbone(create_vit(recipe), recipe, channels, is_new=True)


def backbone_from(start: Weights, channels: int) -> Backbone:
    network = load_network(start)
    pooling = start.pooling or network.pooling
    try:
        architecture, arguments, state = as_timm(network)
        epsilon = next(each.eps for each in network.blocks[0].modules() if hasattr(each, "eps"))
        recipe: Json = {"architecture": architecture, "arguments": arguments, "epsilon": epsilon}
        vit = create_vit(recipe)
        vit.load_state_dict(state)
        is_alike = _is_alike(vit, network, pooling)
    except (AssertionError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError):
        is_alike = False  # there are more ways not to be a ViT than can be listed
    if not is_alike:
        raise InputError(
            f"{start.name} is not a ViT that can be adapted on {TILE} px crops; --init takes one with plain blocks, "
            "and fixed, learnt or rotary positions, like vit-b-dinov3 or hf:facebook/dinov2-small."
        )
    if channels > arguments["in_chans"]:
        raise InputError(f"{start.name} takes one channel, and these shards are in colour; use grey ones.")
    own = [list(values) for values in network.normalisation] if network.normalisation else [None, None]
    recipe |= {"pooling": pooling, "input": _input(arguments["in_chans"], *own)}
    return Backbone(vit, recipe, channels, is_new=False)


@torch.no_grad()
def _is_alike(vit: Any, network: Network, pooling: str) -> bool:
    """Whether the copy, run as training will run it, gives what the start gives."""
    shape = 1, vit.patch_embed.proj.in_channels, TILE, TILE
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    found = through_blocks(vit, with_places(vit, embed_patches(vit, patchify(x, patch_size(vit)))))
    expected = network.run(network.module, x)
    if pooling == "own" and network.own_pool:
        found, expected = vit.forward_head(found, pre_logits=True), network.own_pool(expected)
    return found.shape == expected.shape and bool(torch.cosine_similarity(found, expected, -1).min() > LEAST_COSINE)


def folded(backbone: Backbone) -> Backbone:
    """As a run in the first format had its start: one channel, the paper's input, and the mean of its tokens."""
    stem = backbone.vit.patch_embed.proj
    # The sum over colours answers a grey image exactly as the original answers it three times over.
    stem.weight, stem.in_channels = nn.Parameter(stem.weight.detach().sum(dim=1, keepdim=True)), 1
    arguments = backbone.recipe["arguments"] | {"in_chans": 1}
    return backbone._replace(recipe=backbone.recipe | {"arguments": arguments, "pooling": "mean", "input": _input(1)})
