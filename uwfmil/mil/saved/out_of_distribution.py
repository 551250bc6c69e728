"""Out-of-distribution detection, by the Mahalanobis distance of an image's mean features from the training images'.

A detector keeps a mean and a few principal components, and no image's own features.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.core.arrays import Array

MAX_IMAGES = 1000  # that a detector is fitted to
MIN_PATIENTS = 5
MAX_COMPONENTS = 64
MAX_WIDTH_FOR_SVD = 2048  # wider features go through the images' products, which is many times faster
FOLDS = 5
FALSE_ALARM_RATE = 0.03  # among held-out training images. Under 5%, since the limit is itself an estimate
MARGIN = 1.1  # on the squared distance: a patient's unknown other visits make held-out images look nearer
ARRAY_PREFIX = "familiar."  # of the detector's arrays in a model's file


class OodDetector(NamedTuple):
    """A Gaussian fitted to the training images' mean features, and the distance beyond which an image is flagged."""

    mean: Tensor  # [width]
    spread: Tensor  # [width]: each feature's standard deviation
    directions: Tensor  # [components, width]
    variances: Tensor  # [components + 1]: along each component, and then along any other direction
    limit: Tensor  # a squared distance

    def distance(self, features: Tensor) -> Tensor:
        """The squared distance of [..., width] mean features over the limit. Above 1 is out of distribution."""
        standardised = (features - self.mean) / self.spread
        along = (standardised @ self.directions.T).square()  # [..., components]
        residual = standardised.square().sum(dim=-1) - along.sum(dim=-1)
        squared = (along / self.variances[:-1]).sum(dim=-1) + residual / self.variances[-1]
        return squared / self.limit

    def offset(self, features: Tensor) -> Tensor:
        """[width] mean features less the training images', whitened so that a typical one of those has length 1."""
        standardised = (features - self.mean) / self.spread
        along = standardised @ self.directions.T  # [components]
        residual = standardised - along @ self.directions
        whitened = (along / self.variances[:-1].sqrt()) @ self.directions + residual / self.variances[-1].sqrt()
        return whitened / len(features) ** 0.5

    def arrays(self) -> dict[str, Array]:
        return {ARRAY_PREFIX + name: value.numpy() for name, value in self._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "OodDetector | None":
        """None for a model that has no detector."""
        if ARRAY_PREFIX + "limit" not in arrays:
            return None
        return cls(*(torch.from_numpy(arrays[ARRAY_PREFIX + name]) for name in cls._fields))


def mean_features(bag: Tensor) -> Tensor:
    """[tiles, width] or [tiles, tokens, width] to [width]."""
    return bag.flatten(0, -2).float().mean(dim=0).cpu()


def fit_ood_detector(features: Tensor, groups: Array) -> OodDetector | None:
    """From [images, width] mean features and each image's patient. None where there are too few patients."""
    names, patients = np.unique(groups, return_inverse=True)
    if len(names) < MIN_PATIENTS:
        return None

    # The limit comes from patients who were left out of the fit, as new ones are.
    folds = torch.from_numpy(patients % FOLDS)
    held_out = []
    for fold in range(FOLDS):
        detector = _fit_gaussian(features[folds != fold])
        held_out.append(detector.distance(features[folds == fold]))
    limit = MARGIN * np.quantile(torch.cat(held_out).numpy(), 1 - FALSE_ALARM_RATE, method="weibull")
    return _fit_gaussian(features)._replace(limit=torch.tensor(limit, dtype=torch.float32))


def _fit_gaussian(features: Tensor) -> OodDetector:
    """Probabilistic PCA. The limit is 1, so its distances are plain squared ones."""
    count, width = features.shape
    mean = features.mean(dim=0)
    spread = features.std(dim=0)
    # A feature that hardly varies must not decide the distance alone.
    spread = spread.clamp(min=max(0.2 * spread.mean().item(), 1e-12))

    components = max(1, min(MAX_COMPONENTS, count // 4, width // 2))
    squares, directions = _principal_axes((features - mean) / spread, components)
    variances = squares / count
    residual_variance = variances[components:].sum() / (width - components)
    variances = torch.cat([variances[:components], residual_variance[None]]).clamp(min=1e-6)
    return OodDetector(mean, spread, directions.contiguous(), variances, torch.tensor(1.0))


def _principal_axes(x: Tensor, components: int) -> tuple[Tensor, Tensor]:
    """The sum of squares along every axis, the largest first, and the first axes as [components, width]."""
    if x.shape[1] <= MAX_WIDTH_FOR_SVD:
        _, singular_values, directions = torch.linalg.svd(x, full_matrices=False)
        return singular_values.square(), directions[:components]
    squares, by_image = torch.linalg.eigh(x @ x.T)  # in rising order
    directions = by_image[:, -components:].flip(1).T @ x
    return squares.flip(0).clamp(min=0), F.normalize(directions, dim=1)
