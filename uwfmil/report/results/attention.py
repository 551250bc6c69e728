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


class TestedImage(NamedTuple):
    """The tiles of one image of a test example."""

    values: Array  # [tiles]: attention or evidence
    coords: Array  # [tiles, 2]: x and y of the top left corner
    black: Array  # [tiles]: the share of pixels that are frame
    canvas: Array  # [2]: width and height


class TestedBag(NamedTuple):
    """The tiles of one test example, as a run stored them."""

    row: int  # in the cohort
    images: list[TestedImage]  # in the order of `TargetResults.images[row]`

    @property
    def values(self) -> Array:
        return np.concatenate([image.values for image in self.images])

    @property
    def black(self) -> Array:
        return np.concatenate([image.black for image in self.images])

    def leading_image(self) -> int:
        """The number of the image whose retina has the most attention, or the most evidence either way."""
        return int(np.argmax([np.abs(image.values[image.black < FRAME_TILE]).sum() for image in self.images]))


def read_bags(run: RunResult, shows: str) -> list[TestedBag]:
    """`shows` is "attention" or "evidence"."""
    arrays, _ = read_arrays(run.outputs, ("counts", shows, "coords", "black", "canvas"))
    bag_ends = arrays["counts"].cumsum()
    image_ends = bag_ends
    if len(arrays["canvas"]) > len(bag_ends):
        image_ends = run.array("image_counts").cumsum()
    values, coords, black = (np.split(arrays[name], image_ends[:-1]) for name in (shows, "coords", "black"))

    bags = [TestedBag(row, []) for row in run.tested.rows.tolist()]
    owners = np.searchsorted(bag_ends, image_ends)
    for owner, *fields in zip(owners, values, coords, black, arrays["canvas"], strict=True):
        bags[owner].images.append(TestedImage(*fields))
    return bags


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
            for (file, _), image in zip(data.images[bag.row], bag.images, strict=True):
                of_image = {
                    "seed": run.seed,
                    "fold": run.fold,
                    "image": file.name,
                    "size": arm.method.tiles.size,
                    "canvas_width": image.canvas[0],
                    "canvas_height": image.canvas[1],
                }
                for (x, y), weight in zip(image.coords.tolist(), image.values.tolist(), strict=True):
                    yield {**of_image, "x": x, "y": y, "weight": weight}
