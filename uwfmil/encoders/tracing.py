"""Runs any encoder from pixels to features with a gradient, and keeps the feature maps that the features come from."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.joined import JoinedEncoder
from uwfmil.encoders.multiscale import MultiscaleEncoder, pooled_cells
from uwfmil.encoders.network import Network, computing_in, token_pool
from uwfmil.encoders.tail import Tail, TunedPart
from uwfmil.encoders.weights import JOINED
from uwfmil.encoders.whole import WholeNetwork


class FeatureMap(NamedTuple):
    """A tensor within the encoder that has a vector for each cell of a square grid."""

    tensor: Tensor  # [tiles, channels, rows, columns], [tiles, rows, columns, channels] or [tiles, tokens, channels]
    prefix: int = 0  # tokens that come before the patches
    is_pooled: bool = True  # the features are pooled from it. If not, attention lies between them

    def as_grid(self, values: Tensor) -> Tensor:
        """From the shape of `tensor` to [tiles, channels, rows, columns]."""
        if values.ndim == 3:
            patches = values[:, self.prefix :]
            values = patches.unflatten(1, (math.isqrt(patches.shape[1]), -1))
        elif values.shape[2] == values.shape[3]:
            return values.float()
        return values.permute(0, 3, 1, 2).float()


class Traced(NamedTuple):
    """Some tiles' features, in one graph with the pixels and the feature maps."""

    features: Tensor  # [tiles, width]
    feature_maps: list[FeatureMap]


class Tracer(NamedTuple):
    """One way in which a model sees its tiles."""

    run: Callable[[Tensor], Traced]  # takes [tiles, channels, size, size] floats, on the scale of bytes
    size: int  # that the network is given a tile at
    flip: tuple[int, ...] = ()  # the axes to reverse first


def tracers_of(encoder: Encoder, tuned: TunedPart | None, pooling: str) -> list[Tracer]:
    """The model's features are the mean of these tracers'. `pooling` is the kind of output that it takes."""
    if isinstance(tuned, WholeNetwork):
        return [Tracer(partial(_trace_whole, tuned, pooling), tuned.network.size, flip) for flip in tuned.flips]
    if isinstance(tuned, Tail):
        return [Tracer(partial(_trace_tail, encoder, tuned, pooling), encoder.network.size)]
    if isinstance(encoder, JoinedEncoder):
        size = max(member.network.size for member in encoder.members)
        return [Tracer(partial(_trace_joined, encoder, pooling), size)]
    return [Tracer(partial(_trace_frozen, encoder, pooling), encoder.network.size)]


def _trace_joined(encoder: JoinedEncoder, pooling: str, tiles: Tensor) -> Traced:
    features = []
    feature_maps = []
    for member in encoder.members:
        traced = _trace_frozen(member, member.pooling if pooling == JOINED else pooling, tiles)
        features.append(traced.features)
        feature_maps += traced.feature_maps
    return Traced(torch.cat(features, dim=1), feature_maps)


def _trace_frozen(encoder: Encoder, pooling: str, tiles: Tensor) -> Traced:
    if isinstance(encoder, MultiscaleEncoder):
        return _trace_depths(encoder.feature_maps(tiles), pooled_cells)
    network = encoder.network
    x = encoder.normalised(tiles)
    if encoder.depths == 1:
        return _trace_network(network, x, pooling, encoder.dtype)
    assert network.at_depths
    with computing_in(encoder.dtype, encoder.device):
        maps = network.at_depths(network.module, x, encoder.depths)
    return _trace_depths(maps, lambda maps: torch.cat([each.mean(dim=(2, 3)) for each in maps], dim=1))


def _trace_depths(maps: list[Tensor], pool: Callable[[list[Tensor]], Tensor]) -> Traced:
    """Each map is pooled through a view of its own. Its gradient then leaves out what it does for the deeper maps."""
    views = [each.view_as(each).float() for each in maps]
    return Traced(pool(views), [FeatureMap(view) for view in views])


def _trace_whole(tuned: WholeNetwork, pooling: str, tiles: Tensor) -> Traced:
    return _trace_network(tuned.network, tuned.normalised(tiles), pooling, tuned.dtype)


def _trace_tail(encoder: Encoder, tail: Tail, pooling: str, tiles: Tensor) -> Traced:
    with _inputs_of(tail.blocks[-1:]) as entering, computing_in(encoder.dtype, tiles.device):
        tokens = tail.tokens(encoder.frozen_tokens(encoder.normalised(tiles)).float())
    return Traced(tail.pool(tokens), [_token_map(tokens, entering, encoder.network.prefix, pooling)])


def _trace_network(network: Network, x: Tensor, pooling: str, dtype: torch.dtype) -> Traced:
    with (
        _inputs_of(network.blocks[-1:]) as entering,
        _last_grid_of(() if network.blocks else network.module.modules()) as last_grid,
        computing_in(dtype, x.device),
    ):
        output = network.run(network.module, x)
    if output.ndim == 2:  # the network has pooled it already
        return Traced(output.float(), [FeatureMap(last_grid[0])])
    features = token_pool(network, pooling, dtype)(output)
    return Traced(features, [_token_map(output, entering, network.prefix, pooling)])


def _token_map(tokens: Tensor, entering_last_block: list[Tensor], prefix: int, pooling: str) -> FeatureMap:
    """The last block's patches have no part in its CLS token, so the patches that enter that block stand for them."""
    if pooling == "mean" or not entering_last_block:
        return FeatureMap(tokens, prefix)
    return FeatureMap(entering_last_block[0], prefix, is_pooled=False)


@contextmanager
def _inputs_of(blocks: Sequence[nn.Module] | nn.ModuleList) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
        yield inputs


@contextmanager
def _last_grid_of(layers: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """A list of one: the last output of any layer that still has cells. No two libraries name that layer alike."""
    last: list[Tensor] = []

    def record(_layer: nn.Module, _args: object, output: Any) -> None:
        if isinstance(output, Tensor) and _has_cells(output):
            last[:] = [output]

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        yield last


def _has_cells(tensor: Tensor) -> bool:
    """Whether it is laid out in one of the ways that a `FeatureMap` can be."""
    if tensor.ndim not in (3, 4) or min(tensor.shape[1:]) == 1:
        return False
    if tensor.ndim == 3:
        return math.isqrt(tensor.shape[1]) ** 2 == tensor.shape[1]
    return tensor.shape[2] in (tensor.shape[1], tensor.shape[3])
