"""How far a site's images are, as a whole, from those that a model trained on.

It is the Mahalanobis distance between the two sets' centres, in units of a typical training image's distance from its
own. The centre of a few images strays by chance, which would make any small set look far away. So the patients are
dealt into parts, and the squared distance is the mean product of two different parts' centres, in which chance cancels.
"""

import math

import numpy as np

from uwfmil.core.arrays import Array

PARTS = 32
MIN_PATIENTS = 5


class SiteDistance:
    """Takes one example at a time, and keeps only each part's sum."""

    def __init__(self) -> None:
        self._sums: dict[int, Array] = {}
        self._counts = np.zeros(PARTS)

    def add(self, patient: int, offset: Array) -> None:
        """Patients are numbered from 0. `offset` is from `OodDetector.offset`."""
        part = patient % PARTS
        self._sums[part] = self._sums.get(part, 0) + offset.astype(np.float64)
        self._counts[part] += 1

    def value(self) -> float | None:
        """None where there are too few patients."""
        if len(self._sums) < MIN_PATIENTS:
            return None
        sums = np.stack(list(self._sums.values()))  # [parts, width]
        products = np.square(sums.sum(axis=0)).sum() - np.square(sums).sum()
        pairs = self._counts.sum() ** 2 - np.square(self._counts).sum()
        return math.sqrt(max(products / pairs, 0))
