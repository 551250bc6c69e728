"""The tiles' raw attention or evidence, and what is measured from them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.stats.bootstrap import Estimate

FRAME_TILE = 0.9  # a tile with at least this share of black pixels is frame, not retina
COLUMNS = ("seed", "fold", "image", "x", "y", "size", "canvas_width", "canvas_height", "weight")


class TestedBag(NamedTuple):
    """The tiles of one test example, as a run stored them."""

    row: int  # in the cohort
    values: Array  # [tiles]: attention or evidence
    coords: Array  # [tiles, 2]: x and y of the top left corner
    black: Array  # [tiles]: the share of pixels that are frame
    canvas: Array  # [2]: width and height


def read_bags(run: RunResult, shows: str) -> list[TestedBag]:
    """`shows` is "attention" or "evidence"."""
    arrays, _ = read_arrays(run.outputs, ("counts", shows, "coords", "black", "canvas"))
    boundaries = arrays["counts"].cumsum()[:-1]
    values = np.split(arrays[shows], boundaries)
    coords = np.split(arrays["coords"], boundaries)
    black = np.split(arrays["black"], boundaries)
    fields = zip(run.tested.rows.tolist(), values, coords, black, arrays["canvas"], strict=True)
    return [TestedBag(*bag) for bag in fields]


def concentration(arm: ArmResults) -> tuple[Array, Array]:
    """For each run and test example: the attention on the top three tiles, and its standard deviation."""
    weights = [bag.values for run in arm.runs for bag in read_bags(run, "attention")]
    top_three = np.array([np.sort(bag)[-3:].sum() for bag in weights])
    deviations = np.array([bag.std() for bag in weights])
    return top_three, deviations


def on_the_frame(data: TargetResults, arm: ArmResults) -> tuple[float, Estimate]:
    """The frame tiles' share of a bag, and how much more than that they get of its attention or absolute evidence."""
    shares = []
    excesses = []
    for runs in arm.by_seed:
        bags = [bag for run in runs for bag in read_bags(run, arm.shows)]
        share = np.array([(bag.black >= FRAME_TILE).mean() for bag in bags])
        given = np.array([_given_to_frame(bag) for bag in bags])
        shares.append(share.mean())
        excesses.append(data.resampler.means(np.array([bag.row for bag in bags]), given - share))
    return float(np.mean(shares)), data.resampler.of_runs(excesses)


def _given_to_frame(bag: TestedBag) -> float:
    sizes = np.abs(bag.values)
    return float(sizes[bag.black >= FRAME_TILE].sum() / (sizes.sum() or 1))


def write_tile_values(data: TargetResults, arm: ArmResults, path: Path) -> None:
    """Every tile's raw value, the frame's included."""
    write_csv(path, COLUMNS, _tile_rows(data, arm))


def _tile_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for run in arm.runs:
        for bag in read_bags(run, arm.shows):
            of_bag = {
                "seed": run.seed,
                "fold": run.fold,
                "image": data.cohort.examples[bag.row].name,
                "size": arm.method.tiles.size,
                "canvas_width": bag.canvas[0],
                "canvas_height": bag.canvas[1],
            }
            for (x, y), weight in zip(bag.coords.tolist(), bag.values.tolist(), strict=True):
                yield {**of_bag, "x": x, "y": y, "weight": weight}
