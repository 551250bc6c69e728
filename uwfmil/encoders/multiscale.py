"""An encoder that reads each tile in two views and at several depths, for a head that chooses among them."""

import torch
from torch import Tensor

from uwfmil.core.errors import InputError
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.feature_blocks import CELL_POOLINGS, HALF_SIZE_GREY, FeatureBlock
from uwfmil.encoders.network import computing_in, patch_map, token_pool, tokens_at_depths
from uwfmil.encoders.settings import LUMA, MULTISCALE
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.encoders.whole import in_whole_patches

MAX_DEPTHS = 4
# What networks raise when they cannot give some depths, or take some size.
REFUSALS = (AssertionError, AttributeError, IndexError, InputError, RuntimeError, TypeError, ValueError)


class MultiscaleEncoder(Encoder):
    """It sees a tile as it is, and again in grey at half the resolution, which adds a quarter to the work.

    A small lesion lies in a few cells of an early layer, where a mean would drown it. So at each depth, a feature's
    maximum over the cells is kept beside its mean. A cell is a place in a CNN's feature map, or a ViT's patch token.
    """

    def __init__(self, weights: Weights, device: torch.device, precision: str, normalise: str, channels: int) -> None:
        super().__init__(weights, device, precision, normalise)
        # As many as it can give. With none, its usual embedding is read as a map of one cell.
        self.depths = next((count for count in range(MAX_DEPTHS, 0, -1) if _gives_maps(self, count)), 0)
        self.half = self._at_half_size(weights, precision, normalise)

        is_in_colour = min(channels, self.network.channels) > 1
        self.feature_blocks = _blocks_of(self, self.depths, "colour" if is_in_colour else "grey")
        if self.half:
            self.feature_blocks += _blocks_of(self.half, self.depths, HALF_SIZE_GREY)

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        return {MULTISCALE: pooled_cells(self.feature_maps(tiles))}

    def feature_maps(self, tiles: Tensor) -> list[Tensor]:
        """From bytes to [tiles, width, rows, columns], for each view and depth in turn. Gradients pass through it."""
        tiles = tiles.to(self.device, non_blocking=True)
        grey = _grey(tiles)
        maps = list(_maps_of(self, tiles if self.network.channels > 1 else grey, self.depths).values())
        if self.half:
            maps += _maps_of(self.half, grey, self.depths).values()
        return maps

    def _at_half_size(self, weights: Weights, precision: str, normalise: str) -> Encoder | None:
        """None for a network that runs at one size only."""
        size = in_whole_patches(TILE // 2, self.network)
        try:
            half = Encoder(weights, self.device, precision, normalise, size=size)
        except REFUSALS:
            return None
        if half.network.size == size and _gives_maps(half, self.depths):
            return half
        return None


def pooled_cells(maps: list[Tensor]) -> Tensor:
    """[tiles, features]: of each map in turn, every feature's mean over the cells, and then its maximum."""
    pooled = []
    for feature_map in maps:
        cells = feature_map.flatten(2).transpose(1, 2).float()  # [tiles, cells, width], as it lies in memory
        pooled.append(cells.mean(dim=1))
        if _has_several_cells(feature_map):
            pooled.append(cells.amax(dim=1))
    return torch.cat(pooled, dim=1)


def _has_several_cells(feature_map: Tensor) -> bool:
    return feature_map.shape[2] * feature_map.shape[3] > 1


def _grey(tiles: Tensor) -> Tensor:
    if tiles.shape[1] == 1:
        return tiles
    red, green, blue = tiles.split(1, dim=1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def _maps_of(encoder: Encoder, tiles: Tensor, depths: int) -> dict[str, Tensor]:
    """By the name of their depth, from the shallowest."""
    network = encoder.network
    x = encoder.normalised(tiles)
    with computing_in(encoder.dtype, encoder.device):
        if not depths:
            output = network.run(network.module, x)
            if output.ndim > 2:
                output = token_pool(network, _embedding_kind(encoder), encoder.dtype)(output)
            return {"embedding": output[:, :, None, None]}
        if not network.blocks:
            assert network.at_depths
            return _numbered(network.at_depths(network.module, x, depths))
        tokens = tokens_at_depths(network, network.module, x, depths)

    maps = _numbered([patch_map(network, each) for each in tokens])
    kind = _embedding_kind(encoder)
    if kind != "mean":  # which the last depth has already
        maps["embedding"] = token_pool(network, kind, encoder.dtype)(tokens[-1])[:, :, None, None]
    return maps


def _embedding_kind(encoder: Encoder) -> str:
    """It does not follow a choice between the CLS token and the mean, since that is in no key of stored features."""
    if encoder.pooling == "own":
        return "own"
    return "cls" if encoder.network.has_cls else "mean"


def _numbered(maps: list[Tensor]) -> dict[str, Tensor]:
    return {f"depth {number}": feature_map for number, feature_map in enumerate(maps, 1)}


@torch.no_grad()
def _maps_of_black_tile(encoder: Encoder, depths: int) -> dict[str, Tensor]:
    return _maps_of(encoder, torch.zeros(1, 1, TILE, TILE, dtype=torch.uint8), depths)


def _gives_maps(encoder: Encoder, depths: int) -> bool:
    try:
        maps = _maps_of_black_tile(encoder, depths)
    except REFUSALS:
        return False
    return len(maps) >= depths and all(feature_map.ndim == 4 for feature_map in maps.values())


def _blocks_of(encoder: Encoder, depths: int, view: str) -> list[FeatureBlock]:
    blocks = []
    for depth, feature_map in _maps_of_black_tile(encoder, depths).items():
        poolings = CELL_POOLINGS if _has_several_cells(feature_map) else CELL_POOLINGS[:1]
        blocks += [FeatureBlock(view, depth, pooling, feature_map.shape[1]) for pooling in poolings]
    return blocks
