"""A share with its interval, by a formula, for where there are too many cases or too many shares to resample."""

import math

from uwfmil.core.arrays import Array
from uwfmil.stats.bootstrap import Estimate
from uwfmil.stats.screening import effective_count

Z = 1.96


def proportion(flags: Array, patients: Array) -> Estimate:
    """The share of `flags` that are set, with Wilson's 95% interval. A patient's cases are taken to be all alike."""
    share = float(flags.mean())
    count = effective_count(patients)
    centre = (share * count + Z**2 / 2) / (count + Z**2)
    margin = Z * math.sqrt(share * (1 - share) * count + Z**2 / 4) / (count + Z**2)
    return Estimate(share, max(centre - margin, 0.0), min(centre + margin, 1.0))
