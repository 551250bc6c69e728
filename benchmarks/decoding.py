"""Preparing images, and feeding pretraining. One thread on each side."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from benchmarks import plain
from benchmarks.timing import Row, Setup, seconds, timed
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.core.stop import Stop
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.repeats import SIGNATURE, THUMBNAIL, gaussian_blur
from uwfmil.imaging.resize import resize_grey
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.crops import Crops, draw_crops
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import Index
from uwfmil.shards.pack import pack_shard
from uwfmil.shards.settings import Sharding


def measure(setup: Setup) -> Iterator[Row]:
    torch.set_num_threads(1)
    paths, how = setup.images(), Pretraining()
    each = 1000 / len(paths)
    exact = [np.asarray(plain.prepare(path)) for path in paths]

    def crops_of(number: int) -> list[np.ndarray]:
        pixels = np.asarray(plain.prepare(paths[number]))
        return draw_crops(pixels, how.crops, how.max_black, np.random.default_rng([0, 0, 0, 1 + number]))

    preparing = seconds(lambda: [plain.prepare(path) for path in paths])
    feeding = seconds(lambda: [crops_of(number) for number in range(len(paths))])
    reuse_freed_memory()
    gap = np.mean(
        [np.abs(load_canvas(p, Images()).pixels[0].astype(int) - e).mean() for p, e in zip(paths, exact, strict=True)]
    )
    ours = seconds(lambda: [load_canvas(path, Images()) for path in paths])
    yield Row("Prepare an image", ours * each, "ms", preparing * each, f"{gap:.2f} grey levels apart", gap < 0.3)
    yield from _against_libraries(np.asarray(Image.open(paths[0]).convert("L").reduce(2)))
    for kind in ("png", "jpeg"):
        packed = pack_shard(
            setup.scratch / "train-000000.tar",
            list(map(str, paths)),
            Sharding(format=kind),
            np.zeros((0, SIGNATURE)),
            Stop(),
        )
        batch = partial(
            Crops(Index(setup.scratch, [packed.shard], {}), "train", how, 196).batch, 0, 0, len(paths) * how.crops
        )
        gap = np.median(
            [
                np.abs(crop.numpy().astype(int) - crops_of(n)[0]).mean()
                for n, crop in enumerate(batch().crops[:: how.crops])
            ]
        )
        yield Row(
            f"Feed an image from {kind.upper()} shards",
            seconds(batch) * each,
            "ms",
            feeding * each,
            f"crops {gap:.2f} grey levels apart",
            gap < 1,
        )


def _against_libraries(grey: np.ndarray) -> Iterator[Row]:
    """The two pieces of plumbing that are ours only because they are faster."""
    theirs, resized = timed(
        lambda: Image.fromarray(grey).convert("F").resize((1024, 1024), Image.Resampling.BILINEAR), 9
    )
    ours, found = timed(lambda: resize_grey(grey, 1024, 1024), 9)
    gap = np.abs(found - np.asarray(resized)).max()
    yield Row("Resize, against Pillow in floats", 1000 * ours, "ms", 1000 * theirs, f"{gap:.2f} apart", gap < 0.501)
    plane = found[:THUMBNAIL, :THUMBNAIL].astype(np.float32)
    theirs, expected = timed(lambda: [ndimage.gaussian_filter(plane, sigma) for sigma in (1, 2, 4)], 99)
    ours, blurred = timed(lambda: [gaussian_blur(plane, sigma) for sigma in (1, 2, 4)], 99)
    gap = np.abs(np.subtract(blurred, expected)).max()
    yield Row("Blur a thumbnail, against SciPy", 1000 * ours, "ms", 1000 * theirs, f"{gap:.0e} apart", gap < 1e-3)
