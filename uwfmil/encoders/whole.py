"""An encoder that is tuned whole: every layer trains, on pixels at their own resolution."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.network import Network, computing_in, token_pool
from uwfmil.encoders.sources.base import no_cls
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.tail import TunedPart
from uwfmil.encoders.weights import Weights

Flips = tuple[tuple[int, ...], ...]  # for each view of a tile, the axes that are reversed
NO_FLIPS: Flips = ((),)
EVERY_FLIP: Flips = ((), (3,), (2,), (2, 3))
MIN_TILES_FOR_BATCH_NORM = 4  # the statistics of fewer are too unlike those that prediction will use
MAX_PIXELS_ON_A_CPU = 5_000_000  # at once. Running out of memory there kills the process, so nothing can back off


class PixelEncoder(Encoder):
    """It hands tiles on as they are, and `tail` gives a copy of the whole network to take them.

    It still gives the frozen network's features, which tell an unfamiliar image. Tuned features would do that badly:
    they keep little but the label, and lie closer together for the training images than for any others.
    """

    max_batch = 8  # a tile can be a whole canvas

    def __init__(self, weights: Weights, device: torch.device, precision: str, normalise: str, size: int) -> None:
        super().__init__(weights, device, precision, normalise)
        self.untuned = load_network(weights, in_whole_patches(size, self.network))
        _accept_colour(self.untuned)

    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        return super().__call__(tiles) | {"pixels": tiles}

    def tail(self, pooling: str) -> "WholeNetwork":
        """A fresh, trainable copy of the network."""
        kind = self.pooling if pooling == "auto" else pooling
        if kind == "cls" and not self.network.has_cls:
            raise no_cls(self.name)
        return WholeNetwork(copy.deepcopy(self.untuned), self, kind)


class WholeNetwork(TunedPart):
    """A network that trains, from a tile's bytes to its features."""

    array_prefix = "network."

    def __init__(self, network: Network, frozen: Encoder, pooling: str) -> None:
        super().__init__()
        self.network = network
        self.module = network.module.to(frozen.device).requires_grad_(True)
        if not network.blocks:
            self.module.to(memory_format=torch.channels_last)
        self.mean = frozen.mean
        self.std = frozen.std
        self.dtype = frozen.dtype
        if self.dtype == torch.float16 and frozen.device.type == "cpu":
            self.dtype = torch.float32  # fp16 gradients need loss scaling, which accelerate does only on a GPU
        self.pool = token_pool(network, pooling, self.dtype)
        self.flips = NO_FLIPS  # outside training, the features are the mean of these views'
        self.batch_norms = [module for module in self.module.modules() if isinstance(module, _BatchNorm)]
        if frozen.device.type == "cpu":
            self.max_tiles = max(MIN_TILES_FOR_BATCH_NORM, MAX_PIXELS_ON_A_CPU // network.size**2)
        self.eval()

    @property
    def trained(self) -> nn.Module:
        return self.module

    def statistics(self) -> list[Tensor]:
        """The batch norms' running means and variances."""
        state = self.module.state_dict(keep_vars=True)
        return [tensor for tensor in state.values() if not isinstance(tensor, nn.Parameter)]

    def forward(self, tiles: Tensor) -> Tensor:
        """[tiles, channels, size, size] bytes to [tiles, width]."""
        x = self.normalised(tiles)
        if self.training:
            for norm in self.batch_norms:
                norm.training = len(x) >= MIN_TILES_FOR_BATCH_NORM
        if self.training or self.flips == NO_FLIPS:
            return self.features(x)
        views = torch.cat([x.flip(axes) if axes else x for axes in self.flips])
        return self.features(views).unflatten(0, (len(self.flips), -1)).mean(dim=0)

    def normalised(self, tiles: Tensor) -> Tensor:
        x = tiles.contiguous(memory_format=torch.channels_last).float()
        size = self.network.size
        if x.shape[-1] != size:
            x = F.interpolate(x, (size, size), mode="bilinear", antialias=True)
        x = (x - self.mean) / self.std
        return x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)

    def features(self, x: Tensor) -> Tensor:
        """Of one view of each normalised tile: [tiles, width]."""
        with computing_in(self.dtype, x.device):
            output = self.network.run(self.module, x)
        if output.ndim == 2:  # the network has pooled it already
            return output.float()
        return self.pool(output)

    @contextmanager
    def without_flips(self) -> Iterator[None]:
        flips = self.flips
        self.flips = NO_FLIPS
        try:
            yield
        finally:
            self.flips = flips


def _stem(network: Network) -> nn.Conv2d | None:
    return next((module for module in network.module.modules() if isinstance(module, nn.Conv2d)), None)


def in_whole_patches(size: int, network: Network) -> int:
    """The nearest size that a ViT's patches fill. At any other, it would not see the right and bottom edges."""
    stem = _stem(network)
    if not network.blocks or stem is None:
        return size
    patch = stem.stride[0]
    return patch * round(size / patch)


def _accept_colour(network: Network) -> None:
    """A network that was pretrained on grey starts from the mean of the colours, and can learn to tell them apart."""
    stem = _stem(network)
    if network.channels == 1 and stem is not None:
        stem.weight = nn.Parameter(stem.weight.detach().repeat(1, 3, 1, 1) / 3, requires_grad=False)
        stem.in_channels = network.channels = 3
