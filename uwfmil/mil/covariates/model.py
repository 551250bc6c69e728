"""A fitted model of the covariates, as a model's file holds it."""

from collections.abc import Sequence

import numpy as np

from uwfmil.cohort.covariates.cells import Values
from uwfmil.core.arrays import Array
from uwfmil.core.config import Settings
from uwfmil.mil.covariates.coding import Coding, terms_of
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss, SoftmaxCrossEntropy


def covariate_loss(target: Target) -> Loss:
    """The same under every recipe, so that the covariates alone are one baseline for all of them."""
    return target.full_batch_loss()


def image_scores(image_outputs: Array, loss: Loss) -> Array:
    """[examples, outputs]: a head's outputs, as one score for each output that `loss` has."""
    outputs = image_outputs.astype(np.float64)
    if outputs.shape[1] > loss.outputs:  # a logit for each grade, which becomes the expected grade
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return odds @ np.arange(outputs.shape[1])[:, None] / odds.sum(axis=1, keepdims=True)
    if isinstance(loss, SoftmaxCrossEntropy):  # what an example's logits have in common means nothing
        return outputs - outputs.mean(axis=1, keepdims=True)
    return outputs


class CovariateModel(Settings):
    """Outputs that are a weighted sum of the covariates' terms and, in a joint model, of the images' score."""

    codings: list[Coding]
    weight: list[list[float]]  # [outputs, terms]
    bias: list[float]
    image_weight: list[float] = []  # for each output. Empty for the covariates alone

    def outputs(self, examples: Sequence[Values]) -> Array:
        """[examples, outputs], without the images' part."""
        return terms_of(self.codings, examples).matrix @ np.array(self.weight).T + self.bias

    def joint_outputs(self, examples: Sequence[Values], image_outputs: Array, loss: Loss) -> Array:
        return self.outputs(examples) + image_scores(image_outputs, loss) * self.image_weight
