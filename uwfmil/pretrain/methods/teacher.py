"""The frozen encoder that a student learns from, and the folder in which its outputs are kept between epochs."""

import hashlib
import math
import shutil
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import DamagedFile
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.network import computing_in
from uwfmil.encoders.weights import TILE, Weights

KEPT_OUTPUTS = Path("state", "teacher")  # in a run's folder


class Teacher:
    """It gives each tile a summary token, and a token for each of the student's patches.

    It is no part of the student's module, so no checkpoint holds it and the ranks exchange none of it.
    """

    def __init__(self, weights: Weights, device: torch.device, precision: str, folder: Path | None = None) -> None:
        """With a `folder`, a tile's tokens are worked out once, and read from there afterwards."""
        self.weights = weights
        self.folder = folder
        self.encoder = Encoder(weights, device, precision, normalise="auto")
        network = self.encoder.network
        tokens = self._run(torch.zeros(1, 1, TILE, TILE, dtype=torch.uint8))
        patches = tokens.shape[1] - network.prefix
        if tokens.ndim != 3 or math.isqrt(patches) ** 2 != patches:
            raise InputError(f"--teacher takes a ViT, and {weights.name} is not one; try hf:facebook/dinov2-base.")
        self.width = tokens.shape[-1]

    def tokens(self, tiles: Tensor, grid_side: int) -> Tensor:
        """[tiles, channels, 224, 224] bytes to [tiles, 1 + grid_side², width], in fp16 whether kept or not."""
        # The student's autocast would change the tokens' rounding, and in bf16 it refuses to join fp16 tensors.
        with computing_in(torch.float32, tiles.device):
            if self.folder is None:
                return self._compute(tiles, grid_side)
            return self._read_or_compute(self.folder, tiles, grid_side)

    def _read_or_compute(self, folder: Path, tiles: Tensor, grid_side: int) -> Tensor:
        paths = [folder / self._file_name(tile, grid_side) for tile in tiles.cpu()]
        found = {row: kept for row, path in enumerate(paths) if (kept := _read(path)) is not None}
        missing = [row for row in range(len(tiles)) if row not in found]
        if missing:
            computed = self._compute(tiles[missing], grid_side).cpu()
            if not computed.isfinite().all():
                raise WorkError(f"{self.weights.name} gave tokens that are not finite; try --set precision=fp32.")
            for row, tokens in zip(missing, computed, strict=True):
                write_arrays(paths[row], {"tokens": tokens.numpy()}, {})
                found[row] = tokens
        return torch.stack([found[row] for row in range(len(tiles))]).to(tiles.device)

    def delete_kept(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _file_name(self, tile: Tensor, grid_side: int) -> str:
        digest = hashlib.sha256(f"{self.weights.sha256} {grid_side}".encode())
        digest.update(tile.numpy().tobytes())
        return f"{digest.hexdigest()[:32]}.safetensors"

    def _compute(self, tiles: Tensor, grid_side: int) -> Tensor:
        # Rounding depends on a batch's size. A CPU is as fast on one tile, and so a resumed run gets the same bits.
        pieces = tiles.split(1) if tiles.device.type == "cpu" else [tiles]
        return torch.cat([self._on_grid(self._run(piece), grid_side) for piece in pieces]).half()

    @torch.no_grad()
    def _run(self, tiles: Tensor) -> Tensor:
        encoder = self.encoder
        with computing_in(encoder.dtype, encoder.device):
            output = encoder.network.run(encoder.network.module, encoder.normalised(tiles))
        return encoder.network.pooled_norm(output.float())

    def _on_grid(self, tokens: Tensor, grid_side: int) -> Tensor:
        """The teacher's patches can be of another size than the student's."""
        network = self.encoder.network
        patches = tokens[:, network.prefix :]
        summary = tokens[:, 0] if network.has_cls else patches.mean(dim=1)
        own_side = math.isqrt(patches.shape[1])
        grid = patches.mT.unflatten(2, (own_side, own_side))  # [tiles, width, rows, columns]
        grid = F.interpolate(grid, (grid_side, grid_side), mode="bilinear", antialias=True)
        return torch.cat([summary[:, None], grid.flatten(2).mT], dim=1)


def _read(path: Path) -> Tensor | None:
    try:
        arrays, _ = read_arrays(path)
    except (FileNotFoundError, DamagedFile):
        return None
    return torch.from_numpy(arrays["tokens"])
