"""Time and peak memory at 10,000 and 100,000 small generated images. It needs about 15 GB of scratch space."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import Row, Setup, command
from uwfmil.core.keys import hash_file
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.cache import feature_store
from uwfmil.imaging.repeats import SIGNATURE, similar_pairs
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import cut
from uwfmil.method import Method

ENCODER = "timm:resnet18.a1_in1k"
METHOD = Method(images=Images(size=144), tiles=Tiles(size=32))  # 25 tiles, on a canvas that takes little disk
STUDY = (
    "--encoder",
    ENCODER,
    "--folds=2",
    "--set=images.size=144",
    "--set=tiles.size=32",
    "--set=encode.precision=fp32",
)


def _write_inputs(folder: Path, numbers: range) -> None:
    """Images, and 25 × 768 features for them in the cache: encoding 2.5 million tiles is not what is measured."""
    rng, store = (
        np.random.default_rng(numbers.start),
        feature_store(folder / "cache", METHOD, pin(parse_encoder(ENCODER, folder)), "fp32"),
    )
    layout, pool = (
        cut(np.zeros((1, 144, 144), np.uint8), METHOD.tiles)[1],
        rng.normal(size=(5000, 768)).astype(np.float32),
    )
    with store.writing() as keep:
        for number in numbers:
            path = folder / "images" / str(number % 5) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(40, 200, (32, 32), dtype=np.uint8)).save(path)
            arrays = {"mean": pool[rng.integers(len(pool), size=25)], **layout.to_arrays()}
            keep(hash_file(path), arrays, {"pooling": "mean", "kinds": ["mean"]})


def _model_rows(setup: Setup, count: int) -> Iterator[Row]:
    """Trains on the images' cached features, and predicts them: from those, and then from the cached outputs."""
    folder = setup.scratch
    model = folder / "models" / f"{count}.safetensors"
    cache = ("--cache", folder / "cache", "--device", setup.device)
    elapsed, peak = command("train", "--data", folder / "images", *STUDY, "--recipe=strong", *cache, "--out", model)
    yield Row(f"Train on {count:,} bags", elapsed, "s", check=f"peak {peak:.2f} GB", agrees=peak < 4)
    for name in (f"Predict {count:,} bags", "The same again"):
        elapsed, peak = command("predict", model, folder / "images", *cache, "--out", folder / "graded.csv")
        yield Row(name, elapsed, "s", check=f"peak {peak:.2f} GB", agrees=peak < 2)


def measure(setup: Setup) -> Iterator[Row]:
    folder = setup.scratch
    written = 0
    sweep = [*STUDY, "--seeds=1", "--set=head.epochs=1", "--set=variants.strong.recipe=strong", "--no-report"]
    sweep += ["--cache", str(folder / "cache"), "--device", setup.device]
    for count in (10_000, 100_000):
        _write_inputs(folder, range(written, count))
        written = count
        elapsed, peak = command("shard", folder / "images", "--set=size=224", "--out", folder / "shards")
        yield Row(f"Shard {count:,} images", elapsed, "s", check=f"peak {peak:.2f} GB", agrees=peak < 2)
        elapsed, peak = command("sweep", "--data", folder / "images", *sweep, "--out", folder / "out")
        yield Row(f"Sweep {count:,} bags", elapsed, "s", check=f"peak {peak:.2f} GB", agrees=peak < 4)
        yield from _model_rows(setup, count)
        for made in ("shards", "out", "cache/prepared"):
            shutil.rmtree(folder / made)
    signatures = np.random.default_rng(0).integers(-60, 60, (written, SIGNATURE), dtype=np.int8)
    signatures[-1] = signatures[0]
    start = time.perf_counter()
    pairs = list(similar_pairs(signatures))
    yield Row(
        f"Find repeats among {written:,}",
        time.perf_counter() - start,
        "s",
        None,
        "the planted pair",
        pairs == [(0, written - 1)],
    )
