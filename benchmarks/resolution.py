"""What higher resolution finds, on generated images with lesions a few pixels wide, and what it costs on real ones."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, Setup, command, timed
from uwfmil import load_results
from uwfmil.cohort.canvas import load_canvas
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.core.settings import Method
from uwfmil.features.encode import encode_bags
from uwfmil.features.tiles import cut
from uwfmil.models.encoder import Encoder
from uwfmil.models.names import parse_encoder
from uwfmil.models.weights import pin

ENCODER, IMAGES, SIDE = "timm:resnet18.a1_in1k", 60, 2048
COSTS = {
    "1024 px": {},
    "2048 px": {"images": {"size": 2048}},
    "native size": {"images": {"size": "native"}},
    "native size, without black tiles": {"images": {"size": "native"}, "tiles": {"max_black": 0.9}},
}


def _bag_sizes(encoder: Encoder, paths: list[Path], method: Method) -> list[int]:
    bags = (cut(load_canvas(path, method.images).pixels, method.tiles) for path in paths)
    return [len(layout.coords) for _, layout in encode_bags(encoder, bags)]


def measure(setup: Setup) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        lesions = [(x, y, 1.5 / SIDE) for x, y in rng.uniform(0.3, 0.7, (3 * (number % 2), 2))]
        (folder := setup.scratch / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        draw_eye(number, lesions, (SIDE, SIDE)).save(folder / f"{number}.jpg", quality=95)
    sizes = ("--set=variants.512.images.size=512", "--set=variants.2048.images.size=native", "--device", setup.device)
    command(
        "sweep",
        "--data",
        setup.scratch / "images",
        "--encoder",
        ENCODER,
        "--recipe=strong",
        "--seeds=1",
        *sizes,
        "--no-report",
        "--out",
        setup.scratch / "out",
    )
    for row in load_results(setup.scratch / "out").summary.query("metric == 'auroc'").to_dict("records"):
        size = "1024" if row["variant"] == "strong" else row["variant"]
        yield Row(
            f"Three 4 px lesions in {SIDE} px, seen at {size} px",
            row["mean"],
            "AUROC",
            check=f"{row['low']:.2f} to {row['high']:.2f}",
        )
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
