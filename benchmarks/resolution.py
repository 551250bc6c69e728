"""What higher resolution finds, on generated images with lesions a few pixels wide, and what it costs on real ones."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, Setup, command, timed
from uwfmil import load_results
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.encode import encode_bags
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.tiles import cut
from uwfmil.method import Method

ENCODER, EACH_CLASS, SIDE = "timm:resnet18.a1_in1k", 40, 2048
LESIONS = (3, 10, 40)
COSTS = {
    "1024 px": {},
    "2048 px": {"images": {"size": 2048}},
    "native size": {"images": {"size": "native"}},
    "native size, without black tiles": {"images": {"size": "native"}, "tiles": {"max_black": 0.9}},
}


def _bag_sizes(encoder: Encoder, paths: list[Path], method: Method) -> list[int]:
    bags = (cut(load_canvas(path, method.images).pixels, method.tiles) for path in paths)
    return [len(layout.coords) for _, layout in encode_bags(encoder, bags)]


def _write_eyes(folder: Path, count: int) -> None:
    """Healthy eyes, which are the same for every count and so are encoded once, and others with `count` lesions."""
    rng = np.random.default_rng(count)
    for number in range(2 * EACH_CLASS):
        lesions = [(x, y, 1.5 / SIDE) for x, y in rng.uniform(0.3, 0.7, (count * (number % 2), 2))]
        path = folder / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_eye(number, lesions, (SIDE, SIDE)).save(path, quality=95)


def _scores(setup: Setup, count: int) -> Iterator[Row]:
    images, out = setup.scratch / f"images-{count}", setup.scratch / f"out-{count}"
    _write_eyes(images, count)
    sizes = ("--set=variants.512.images.size=512", "--set=variants.2048.images.size=native")
    how = ("--encoder", ENCODER, "--recipe=strong", "--seeds=1", "--no-report", "--device", setup.device)
    command("sweep", "--data", images, *how, *sizes, "--cache", setup.scratch / "cache", "--out", out)
    for row in load_results(out).summary.query("metric == 'auroc'").to_dict("records"):
        size = "1024" if row["variant"] == "strong" else row["variant"]
        yield Row(
            f"{count} lesions of 4 px in {SIDE} px, seen at {size} px",
            row["mean"],
            "AUROC",
            check=f"{row['low']:.2f} to {row['high']:.2f}",
        )


def measure(setup: Setup) -> Iterator[Row]:
    for count in LESIONS:
        yield from _scores(setup, count)
    reuse_freed_memory()
    device, paths = resolve_device(setup.device), setup.images()[::3]
    encoder = Encoder(pin(parse_encoder(ENCODER, setup.scratch)), device, resolve_precision("auto", device), "paper")
    for name, changes in COSTS.items():
        elapsed, sizes_found = timed(partial(_bag_sizes, encoder, paths, Method.model_validate(changes)), 1)
        yield Row(
            f"Prepare and encode an image at {name}",
            elapsed / len(paths),
            "s",
            check=f"{np.mean(sizes_found):.0f} tiles a bag",
        )
