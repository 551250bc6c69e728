"""A head's checkpoint in formats 1 and 2, which kept each group of parameters as one flat buffer."""

import math
from collections.abc import Iterator, Sequence

from uwfmil.core.arrays import Array

Shape = tuple[int, ...]
FIRST_NAMED_VERSION = 3
ALIGNMENT = 16  # each tensor began at a multiple of this in its buffer


def upgrade_head_checkpoint(
    arrays: dict[str, Array], version: int, groups: Sequence[Sequence[Shape]]
) -> dict[str, Array]:
    """`groups` has the shapes of the head's parameters, and then of the tuned blocks' if there are any.

    The old arrays were numbered: for each group its values, Adam's two moments and its step; then each group's best
    values; then the epoch's loss.
    """
    if version >= FIRST_NAMED_VERSION:
        return arrays
    old = [arrays[str(number)] for number in range(len(arrays))]
    upgraded = {"epoch_loss": old[-1]}
    number = 0
    for group, shapes in enumerate(groups):
        values, mean, square, step = old[4 * group : 4 * group + 4]
        best = old[4 * len(groups) + group]
        for span, shape in _spans(shapes):
            upgraded[f"parameter.{number}"] = values[span].reshape(shape)
            upgraded[f"best.{number}"] = best[span].reshape(shape)
            upgraded[f"optimiser.{number}.exp_avg"] = mean[span].reshape(shape)
            upgraded[f"optimiser.{number}.exp_avg_sq"] = square[span].reshape(shape)
            upgraded[f"optimiser.{number}.step"] = step
            number += 1
    return upgraded


def _spans(shapes: Sequence[Shape]) -> Iterator[tuple[slice, Shape]]:
    start = 0
    for shape in shapes:
        size = math.prod(shape)
        yield slice(start, start + size), shape
        start += math.ceil(size / ALIGNMENT) * ALIGNMENT
