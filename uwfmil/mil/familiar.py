"""Whether an image is like those that a model trained on: its Mahalanobis distance from their mean features.

What is kept is a mean and a few directions of variation, and no image's own features.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array

MOST_IMAGES, FEWEST_PATIENTS = 1000, 5
MOST_DIRECTIONS, FOLDS = 64, 5
MARKED = 0.03  # of held-out training images. Under 5%, since the limit is itself an estimate
MARGIN = 1.1  # on the squared distance: a patient's unknown other visits make held-out images look nearer
PREFIX = "familiar."


class Familiarity(NamedTuple):
    mean: Tensor
    spread: Tensor
    directions: Tensor  # [directions, features]
    variances: Tensor  # along each, and last along any other
    limit: Tensor

    def strangeness(self, summaries: Tensor) -> Tensor:
        """Above 1 is unfamiliar."""
        x = (summaries - self.mean) / self.spread
        along = (x @ self.directions.T).square()
        rest = x.square().sum(dim=-1) - along.sum(dim=-1)
        return ((along / self.variances[:-1]).sum(dim=-1) + rest / self.variances[-1]) / self.limit

    def arrays(self) -> dict[str, Array]:
        return {PREFIX + name: value.numpy() for name, value in self._asdict().items()}

    @classmethod
    def stored_in(cls, arrays: Mapping[str, Array]) -> "Familiarity | None":
        if PREFIX + "limit" not in arrays:
            return None
        return cls(*(torch.from_numpy(arrays[PREFIX + name]) for name in cls._fields))


def summary_of(bag: Tensor) -> Tensor:
    """The mean over its tiles, and over their tokens where it has those."""
    return bag.flatten(0, -2).float().mean(dim=0).cpu()


def fit_familiarity(summaries: Tensor, groups: Array) -> Familiarity | None:
    """The limit comes from patients who were left out of the fit, as new ones are."""
    names, patients = np.unique(groups, return_inverse=True)
    if len(names) < FEWEST_PATIENTS:
        return None
    folds = torch.from_numpy(patients % FOLDS)
    held_out = torch.cat([_fit(summaries[folds != n]).strangeness(summaries[folds == n]) for n in range(FOLDS)])
    limit = MARGIN * np.quantile(held_out.numpy(), 1 - MARKED, method="weibull")
    return _fit(summaries)._replace(limit=torch.tensor(limit, dtype=torch.float32))


def _fit(summaries: Tensor) -> Familiarity:
    mean, spread = summaries.mean(dim=0), summaries.std(dim=0)
    spread = spread.clamp(min=max(0.2 * spread.mean().item(), 1e-12))
    _, singular, directions = torch.linalg.svd((summaries - mean) / spread, full_matrices=False)
    variances, (count, width) = singular.square() / len(summaries), summaries.shape
    kept = max(1, min(MOST_DIRECTIONS, count // 4, width // 2))
    variances = torch.cat([variances[:kept], variances[kept:].sum()[None] / (width - kept)]).clamp(min=1e-6)
    return Familiarity(mean, spread, directions[:kept].contiguous(), variances, torch.tensor(1.0))
