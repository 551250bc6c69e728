"""Preparing images, and feeding pretraining. One thread on each side."""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from benchmarks import plain
from benchmarks.timing import Row, Setup, seconds, timed
from benchmarks.turns import in_turns
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.core.stop import Stop
from uwfmil.encoders.weights import TILE
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.repeats import SIGNATURE, THUMBNAIL, gaussian_blur
from uwfmil.imaging.resize import resize_grey
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.feed.batches import Feed
from uwfmil.pretrain.methods.pretext import Batch, Pretext, build_pretext, find_crops
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import Index
from uwfmil.shards.pack import pack_shard
from uwfmil.shards.settings import Sharding


def measure(setup: Setup) -> Iterator[Row]:
    torch.set_num_threads(1)
    paths, settings = setup.images(), Pretraining()
    each = 1000 / len(paths)
    exact = [np.asarray(plain.prepare(path)) for path in paths]

    def crops_of(number: int) -> list[np.ndarray]:
        pixels = np.asarray(plain.prepare(paths[number]))
        corners = find_crops(
            pixels[None], settings.crops, settings.max_black, np.random.default_rng([0, 0, 0, 1 + number])
        )
        return [pixels[y : y + TILE, x : x + TILE] for y, x in corners]

    preparing = seconds(lambda: [plain.prepare(path) for path in paths])
    feeding = seconds(lambda: [crops_of(number) for number in range(len(paths))])
    reuse_freed_memory()
    gap = np.mean(
        [np.abs(load_canvas(p, Images()).pixels[0].astype(int) - e).mean() for p, e in zip(paths, exact, strict=True)]
    )
    ours = seconds(lambda: [load_canvas(path, Images()) for path in paths])
    yield Row("Prepare an image", ours * each, "ms", preparing * each, f"{gap:.2f} grey levels apart", gap < 0.3)
    yield from _against_libraries(np.asarray(Image.open(paths[0]).convert("L").reduce(2)))
    expected = [crops_of(number)[0] for number in range(len(paths))]
    yield from _feeds(setup, feeding * each, expected)


def _shard(setup: Setup, name: str, settings: Sharding, pillow_png: bool = False) -> Index:
    sources, path = list(map(str, setup.images())), setup.scratch / name / "train-000000.tar"
    return Index(
        path.parent, [pack_shard(path, sources, settings, np.zeros((0, SIGNATURE)), Stop(), pillow_png).shard], {}
    )


def _feeds(setup: Setup, from_originals: float, expected: list[np.ndarray]) -> Iterator[Row]:
    mae, dino = (build_pretext(Pretraining(method=name, model="tiny"), None, 1) for name in ("mae", "dino"))
    png, jpeg = _shard(setup, "png", Sharding()), _shard(setup, "jpeg", Sharding(format="jpeg"))

    def fed(index: Index, pretext: Pretext) -> Batch:
        feed = Feed(index, "train", pretext)
        return next(feed.batches(0, [(0, feed.total_crops)], 0, torch.device("cpu")))

    by_offset = partial(_read_by_offset, _shard(setup, "first", Sharding(), pillow_png=True), mae)
    works: list[Callable[[], object]] = [
        partial(fed, png, mae),
        partial(fed, jpeg, mae),
        partial(fed, png, dino),
        by_offset,
    ]
    lossless, lossy, views, before = (1000 * seconds / len(expected) for seconds in in_turns(works, 9))
    for kind, index, taken in (("PNG", png, lossless), ("JPEG", jpeg, lossy)):
        firsts = fed(index, mae).views["crops"][:: mae.settings.crops, 0].numpy().astype(int)
        gap = np.median(np.abs(firsts - expected).mean(axis=(1, 2)))
        check = f"crops {gap:.2f} grey levels apart"
        yield Row(f"Feed an image from {kind} shards", taken, "ms", from_originals, check, gap < 1)
    is_same = np.array_equal(by_offset(), fed(png, mae).views["crops"])
    yield Row("PNG, against Pillow's filters and decoder", lossless, "ms", before, "the same crops", is_same)
    yield Row("DINO's ten views of a crop, from PNG shards", views / dino.settings.crops, "ms")


def _read_by_offset(index: Index, mae: Pretext) -> np.ndarray:
    """As shards of the first format were fed."""
    crops = []
    for number, (offset, length, crc) in enumerate(index.shards[0].members):
        with (index.folder / index.shards[0].name).open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), length, offset)
        assert zlib.crc32(content) == crc
        pixels = np.asarray(Image.open(io.BytesIO(content)))[None]
        drawn = mae.draw_views(pixels, np.random.default_rng([0, 0, 0, 1 + number]))
        crops += [views["crops"] for views in drawn] + [mae.blank_views()["crops"]] * (mae.settings.crops - len(drawn))
    return np.stack(crops)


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
