"""Preparing images, and feeding pretraining. One thread on each side."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import plain
from benchmarks.timing import Row, Setup, seconds
from uwfmil.cohort.canvas import load_canvas
from uwfmil.cohort.repeats import SIGNATURE
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.core.settings import Images, Pretraining, Sharding
from uwfmil.core.stop import Stop
from uwfmil.pretrain.crops import Crops, draw_crops
from uwfmil.shards.index import Index
from uwfmil.shards.pack import pack_shard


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
