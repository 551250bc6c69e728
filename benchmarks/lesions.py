"""How often a map's peak lies on a lesion: `python -m benchmarks.lesions MASKS.csv MODEL...`

MASKS.csv has the columns `image` and `mask`, with paths from its own folder. A mask is not zero on a lesion.
Each model is set beside its own tile maps, and beside itself with a head of random weights.
"""

import csv
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.stats import binomtest

from uwfmil.cohort.example import Example
from uwfmil.core.arrays import Array
from uwfmil.features.encode import EncodedImage
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.field import find_retina
from uwfmil.imaging.settings import Images
from uwfmil.mil.examples import bag_of
from uwfmil.mil.maps.example import Mapper
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.model_file import read_card
from uwfmil.mil.saved.networks import Networks
from uwfmil.report.drawing.heatmaps import TileValues, painted

WITHIN = 15  # pixels of the original
HALVES = {"odd rows": slice(0, None, 2), "even rows": slice(1, None, 2)}


def report(name: str, hits: Sequence[bool]) -> None:
    """With Wilson's interval. Each half is given too, so that a method can be chosen on one of them."""
    cells = []
    for part, rows in {"all": slice(None), **HALVES}.items():
        own = hits[rows]
        low, high = binomtest(sum(own), len(own)).proportion_ci(method="wilson")
        cells.append(f"{part} {sum(own)}/{len(own)} = {np.mean(own):.0%} ({low:.0%} to {high:.0%})")
    print(f"{name}: {'; '.join(cells)}", flush=True)


def without_a_model(images: list[Path], near: list[Array]) -> None:
    chances = []
    for path, is_near in zip(images, near, strict=True):
        retina = find_retina(load_canvas(path, Images(size="native")).pixels)
        chances.append(is_near[retina].mean())
    resampled = np.random.default_rng(0).choice(chances, (1000, len(chances))).mean(axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    print(f"a random point of the retina: {np.mean(chances):.0%} ({low:.0%} to {high:.0%})")

    if len({is_near.shape for is_near in near}) == 1:
        counts = np.sum(near, axis=0, dtype=np.int32)
        best = np.unravel_index(counts.argmax(), counts.shape)
        report("the best fixed point, chosen with these masks", [bool(is_near[best]) for is_near in near])


def tile_peak(networks: Networks, image: EncodedImage, canvas: Canvas) -> tuple[int, int]:
    """The middle of the retina that the tiles' attention or evidence colours most strongly."""
    features, layout = image
    by_head = []
    for head in networks.heads:
        bag = bag_of([(features[head.bag_kind], layout.positions)])
        by_head += head.model.predict([bag]).tile_scores
    tiles = TileValues(np.mean(by_head, axis=0), layout.coords, networks.tiling.size, layout.canvas)
    heat = painted(tiles, canvas.pixels.shape[1:])
    heat[~find_retina(canvas.pixels)] = np.nan
    rows, columns = np.nonzero(heat == np.nanmax(heat))
    left, top, right, bottom = canvas.facts["box"]
    height, width = heat.shape
    return int(left + columns.mean() * (right - left) / width), int(top + rows.mean() * (bottom - top) / height)


def randomise_heads(mapper: Mapper) -> None:
    """Each weight gets a random sign. It keeps its size, which suits the scale of its feature."""
    for model in mapper.models:
        weights = model.head.classifier.weight.data
        weights *= 2 * torch.randint(2, weights.shape) - 1


def measure(model: Path, images: list[Path], near: list[Array]) -> None:
    card = read_card(model)
    ensemble = Ensemble([model], card, "cpu", None)
    networks = ensemble.networks
    mapper = Mapper(networks.encoder, card.method, card.target, [head.model for head in networks.heads])
    canvases = [load_canvas(path, card.method.images) for path in images]

    started = time.process_time()
    encoded = list(networks.encode(canvases))
    results = [networks.run_heads([image]) for image in encoded]
    print(f"{model.stem}: {(time.process_time() - started) / len(images):.2f} core-seconds a prediction")
    predictions = ensemble.predict([Example((), None)] * len(images), np.array([each.outputs for each in results]))
    probabilities = [prediction.probabilities for prediction in predictions]

    def hits(peaks: Sequence[tuple[int, int]]) -> list[bool]:
        return [bool(is_near[y, x]) for is_near, (x, y) in zip(near, peaks, strict=True)]

    def peak(row: int) -> tuple[int, int]:
        (evidence,) = mapper.maps([canvases[row]], probabilities[row], [encoded[row]])
        return evidence.peak()

    started = time.process_time()
    report(f"{model.stem}, evidence map", hits([peak(row) for row in range(len(images))]))
    print(f"{model.stem}: {(time.process_time() - started) / len(images):.2f} core-seconds a map")
    if card.method.head.pool.shows:
        peaks = [tile_peak(networks, *pair) for pair in zip(encoded, canvases, strict=True)]
        report(f"{model.stem}, tile map", hits(peaks))

    torch.manual_seed(0)
    peaks = []
    for row in range(len(images)):
        randomise_heads(mapper)  # afresh for each image, so that the rate is not one draw's luck
        peaks.append(peak(row))
    report(f"{model.stem}, random head", hits(peaks))


def main(table: Path, *models: Path) -> None:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    images = [table.parent / row["image"] for row in rows]
    masks = (np.asarray(Image.open(table.parent / row["mask"])) for row in rows)
    near = [distance_transform_edt(mask == 0) <= WITHIN for mask in masks]
    without_a_model(images, near)
    for model in models:
        measure(model, images, near)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
