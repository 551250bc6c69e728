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
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.field import find_retina
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import Ensemble, LoadedExample, Prediction
from uwfmil.report.drawing.heatmaps import TileValues, painted

WITHIN = 15  # pixels of the original
HALVES = {"odd rows": slice(0, None, 2), "even rows": slice(1, None, 2)}


def report(name: str, hits: Sequence[bool]) -> None:
    """With Wilson's interval. The method was chosen on the odd rows of IDRiD's table, so each half is given too."""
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


def tile_peak(prediction: Prediction, canvas: Canvas, tile_size: int) -> tuple[int, int]:
    """The middle of the retina that the tiles' attention or evidence colours most strongly."""
    assert prediction.tiles is not None
    (layout,) = prediction.layouts
    heat = painted(TileValues(prediction.tiles, layout.coords, tile_size, layout.canvas), canvas.pixels.shape[1:])
    heat[~find_retina(canvas.pixels)] = np.nan
    rows, columns = np.nonzero(heat == np.nanmax(heat))
    left, top, right, bottom = canvas.facts["box"]
    height, width = heat.shape
    return int(left + columns.mean() * (right - left) / width), int(top + rows.mean() * (bottom - top) / height)


def randomise_heads(ensemble: Ensemble) -> None:
    """Each output's weights are shuffled and given random signs, which keeps their sizes."""
    for model in ensemble.mapper.models:
        for weights in model.head.classifier.weight.data:
            signs = 2 * torch.randint(2, weights.shape) - 1
            weights.copy_(weights[torch.randperm(len(weights))] * signs)


def measure(model: Path, images: list[Path], near: list[Array]) -> None:
    ensemble = Ensemble([model], torch.device("cpu"), None)
    method = ensemble.card.method
    canvases = [load_canvas(path, method.images) for path in images]
    examples = (LoadedExample(row, Example((), None), [], [canvas]) for row, canvas in enumerate(canvases))
    predictions = [prediction for _, prediction in ensemble.predict(examples)]
    predicted = list(zip(predictions, canvases, strict=True))

    def hits(peaks: Sequence[tuple[int, int]]) -> list[bool]:
        return [bool(is_near[y, x]) for is_near, (x, y) in zip(near, peaks, strict=True)]

    def peak(prediction: Prediction, canvas: Canvas) -> tuple[int, int]:
        return ensemble.mapper.maps([canvas], prediction.probabilities)[0].peak()

    started = time.process_time()
    report(f"{model.stem}, evidence map", hits([peak(*pair) for pair in predicted]))
    print(f"{model.stem}: {(time.process_time() - started) / len(images):.2f} core-seconds a map")
    if predictions[0].tiles is not None:
        report(f"{model.stem}, tile map", hits([tile_peak(*pair, method.tiles.size) for pair in predicted]))

    torch.manual_seed(0)
    peaks = []
    for pair in predicted:
        randomise_heads(ensemble)  # afresh for each image, so that the rate is not one draw's luck
        peaks.append(peak(*pair))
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
