"""A run's raw attention weights, and what is measured from them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults


class Attended(NamedTuple):
    row: int
    weights: Array
    coords: Array
    black: Array
    canvas: Array


def attended(run: RunResult, shown: str = "attention") -> list[Attended]:
    arrays, _ = read_arrays(run.outputs, ("counts", shown, "coords", "black", "canvas"))
    parts = [np.split(arrays[name], arrays["counts"].cumsum()[:-1]) for name in (shown, "coords", "black")]
    return [Attended(*values) for values in zip(run.tested.rows.tolist(), *parts, arrays["canvas"], strict=True)]


def concentration(arm: ArmResults) -> tuple[Array, Array]:
    """For each run and test image: the mass of the top three tiles, and the weights' standard deviation."""
    bags = [bag.weights for run in arm.runs for bag in attended(run)]
    return np.array([np.sort(weights)[-3:].sum() for weights in bags]), np.array([weights.std() for weights in bags])


def write_weights(data: TargetResults, arm: ArmResults, path: Path) -> None:
    def rows() -> Iterator[Json]:
        for run in arm.runs:
            for bag in attended(run, arm.shows):
                known = {"seed": run.seed, "fold": run.fold, "image": data.cohort.examples[bag.row].name}
                known |= {"size": arm.method.tiles.size, "canvas_width": bag.canvas[0], "canvas_height": bag.canvas[1]}
                for (x, y), weight in zip(bag.coords.tolist(), bag.weights.tolist(), strict=True):
                    yield {**known, "x": x, "y": y, "weight": weight}

    write_csv(path, ("seed", "fold", "image", "x", "y", "size", "canvas_width", "canvas_height", "weight"), rows())
