"""Random crops and masks from the shards.

An epoch is one sequence of crops, image after image, and a step is a slice of it. Each image draws from its own
seed. So what a step sees depends on neither the ranks, the workers, nor where a run was stopped.
"""

import io
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from uwfmil.core.arrays import Array
from uwfmil.core.errors import WorkError
from uwfmil.encoders.weights import TILE
from uwfmil.imaging.canvas import BLACK
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import SPLITS, Index, read_member

DRAWS = 12  # tries for each crop that is wanted
OPEN_SHARDS = 8  # images are mixed among this many shards at a time, which keeps reads local


class Batch(NamedTuple):
    crops: Tensor  # [crops, 224, 224] bytes
    order: Tensor  # [crops, patches]: the visible patches, then the masked ones
    weight: Tensor  # [crops]: 0 where no crop with enough retina was found


def draw_crops(pixels: Array, count: int, max_black: float, rng: np.random.Generator) -> list[Array]:
    """Fewer than `count` where the image is nearly all black."""
    crops = []
    for y, x in rng.integers(0, np.array(pixels.shape) - TILE + 1, (count * DRAWS, 2)):
        crop = pixels[y : y + TILE, x : x + TILE]
        if np.count_nonzero(crop <= BLACK) <= max_black * crop.size:
            crops.append(crop)
            if len(crops) == count:
                break
    return crops


class Crops(Dataset[Batch | str]):
    """Indexed by (epoch, first crop, end). Epoch 0 is the fixed order of validation and testing."""

    def __init__(self, index: Index, split: str, how: Pretraining, patches: int) -> None:
        self.how, self.patches, self.split = how, patches, SPLITS.index(split)
        shards = index.of(split)
        self.paths = [index.folder / shard.name for shard in shards]
        self.members = np.array([(n, *member) for n, shard in enumerate(shards) for member in shard.members], np.int64)
        self.total = len(self.members) * how.crops
        self._order = 0, np.arange(len(self.members))

    def image_order(self, epoch: int) -> Array:
        if epoch == 0:
            return np.arange(len(self.members))
        if self._order[0] != epoch:
            rng = np.random.default_rng([self.how.seed, epoch])
            turn = rng.permutation(len(self.paths))[self.members[:, 0]] // OPEN_SHARDS
            self._order = epoch, np.lexsort((rng.random(len(turn)), turn))
        return self._order[1]

    def batch(self, epoch: int, start: int, end: int) -> Batch:
        """A rank with nothing to do gets one crop of no weight, and so keeps step with the others."""
        size, each, images = max(1, end - start), self.how.crops, self.image_order(epoch)
        crops, weight = np.zeros((size, TILE, TILE), np.uint8), np.zeros(size, np.float32)
        order = np.tile(np.arange(self.patches), (size, 1))
        for place in range(start // each, -(-end // each) if end > start else 0):
            shard, *member = self.members[images[place]].tolist()
            pixels = np.asarray(Image.open(io.BytesIO(read_member(self.paths[shard], *member))))
            rng = np.random.default_rng([self.how.seed, epoch, self.split, 1 + images[place]])
            for row, crop in enumerate(draw_crops(pixels, each, self.how.max_black, rng), place * each - start):
                shuffled = rng.permutation(self.patches)
                if 0 <= row < end - start:
                    crops[row], order[row], weight[row] = crop, shuffled, 1
        return Batch(*map(torch.from_numpy, (crops, order, weight)))

    def __getitem__(self, span: tuple[int, int, int]) -> Batch | str:
        try:
            return self.batch(*span)
        except WorkError as error:  # raised in a loader, it would come back wrapped in a traceback
            return str(error)


def _ignore_signals(_: int) -> None:
    """Slurm signals loaders too, and the rank still needs them to reach the end of its step."""
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load(crops: Crops, spans: Sequence[tuple[int, int, int]], workers: int, pin: bool) -> Iterator[Batch]:
    loader = DataLoader(
        crops,
        batch_size=None,
        sampler=spans,
        num_workers=min(workers, len(spans)),
        pin_memory=pin,
        worker_init_fn=_ignore_signals,
        multiprocessing_context="fork" if workers and spans else None,
    )
    for batch in loader:
        if isinstance(batch, str):
            raise WorkError(batch)
        yield batch
