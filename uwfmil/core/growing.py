"""An array that is filled a few rows at a time."""

import numpy as np

from uwfmil.core.arrays import Array


class GrowingArray:
    """It takes the place of a list of small arrays, in a loop that also makes and frees large tensors.

    Each small array that stays alive can lie between two freed tensors. glibc then finds neither gap wide enough for
    the next aligned one, and memory grows by a tensor on every turn.
    """

    def __init__(self) -> None:
        self._room: Array = np.empty(0)
        self._count = 0

    def extend(self, rows: Array) -> None:
        end = self._count + len(rows)
        if end > len(self._room) or not self._count:
            larger = np.empty((2 * end, *rows.shape[1:]), rows.dtype)
            if self._count:
                larger[: self._count] = self.rows
            self._room = larger
        self._room[self._count : end] = rows
        self._count = end

    @property
    def rows(self) -> Array:
        return self._room[: self._count]
