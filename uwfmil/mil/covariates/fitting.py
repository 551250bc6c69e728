"""Fits the covariates alone, and then adds the images' score to them.

The images come in as one score for each output, from a head that had not trained on that patient. So a few covariates
cannot drown among thousands of features, any solver's head will do, and images that say nothing get no weight: the
joint model is then the covariates' own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.covariates.cells import Covariate, Values
from uwfmil.core.arrays import Array
from uwfmil.mil.covariates.coding import learn_coding, terms_of
from uwfmil.mil.covariates.model import CovariateModel, covariate_loss, image_scores
from uwfmil.mil.covariates.regression import CovariateRegression
from uwfmil.mil.problem import HeldOut
from uwfmil.mil.saved.fold_ensemble import deal_patients
from uwfmil.targets.base import Target

PARTS = 5  # of the cross-validation that chooses the penalties
# A penalty p is a normal prior on a term's weight, with variance 1 / p. The most cautious come first.
STRAIGHT_PENALTIES = (300, 30, 3, 0.3)
BEND_PENALTIES = (np.inf, 100, 10, 1)
CORRECTION_PENALTIES = (np.inf, 30, 1)
RESCALING_PENALTY = 4
IMAGE_PENALTY = 1


class Training(NamedTuple):
    """A fold's training examples, and then its validation ones. It has no test examples."""

    target: Target
    covariates: Sequence[Covariate]
    values: Sequence[Values]
    labels: Array
    patients: Array  # a number for each example


class FittedCovariates(NamedTuple):
    """A model, and the cross-validated outputs to fit its decision rule to."""

    model: CovariateModel
    held_out: HeldOut


def fit_alone(training: Training) -> FittedCovariates:
    """A number's effect may bend, where that helps. A baseline that missed a curve would flatter the images."""
    loss = covariate_loss(training.target)
    codings = [learn_coding(covariate, training.values, training.patients) for covariate in training.covariates]
    terms, is_bend = terms_of(codings, training.values)
    regression = CovariateRegression(
        loss=loss,
        terms=terms,
        wanted=loss.wanted(training.labels).astype(np.float64),
        parts=_deal(training.target, training.labels, training.patients),
        offset=np.zeros((len(terms), loss.outputs)),
    )
    best = regression.best_of([np.where(is_bend, np.inf, penalty) for penalty in STRAIGHT_PENALTIES])
    if is_bend.any():
        best = regression.best_of([np.where(is_bend, penalty, best.penalties) for penalty in BEND_PENALTIES])

    weight, bias = regression.fit(best.penalties)
    model = CovariateModel(codings=codings, weight=weight.T.tolist(), bias=bias.tolist())
    return FittedCovariates(model, HeldOut(np.arange(len(terms)), best.outputs, training.labels))


def fit_joint(training: Training, images: HeldOut) -> FittedCovariates:
    """Starts from the covariates' own outputs, and fits three things on the examples that the head held out.

    1. A weight for the images' score, which cannot be negative.
    2. A rescaling of the covariates' outputs, since the images may already show some of what they say.
    3. A correction to each covariate's weight, for the same reason, where there are examples enough for it to help.
    """
    loss = covariate_loss(training.target)
    alone, alone_held_out = fit_alone(training)
    held = images.indices
    known = alone_held_out.outputs[held]
    scores = image_scores(images.outputs, loss)
    spread = scores.std(axis=0)
    spread[spread < 1e-9] = np.inf  # a score that does not vary is left out
    terms, is_bend = terms_of(alone.codings, [training.values[index] for index in held])

    # Each output takes its own score and its own rescaling, and none of another output's.
    own = np.eye(loss.outputs, dtype=bool)
    free = np.full((terms.shape[1], loss.outputs), np.inf)
    regression = CovariateRegression(
        loss=loss,
        terms=np.hstack([scores / spread, known, terms]),
        wanted=loss.wanted(images.labels).astype(np.float64),
        parts=_deal(training.target, images.labels, training.patients[held]),
        offset=known,
        lowest=np.vstack([np.zeros(own.shape), np.where(own, -1, 0), -free]),
        highest=np.vstack([np.where(own, np.inf, 0), np.where(own, np.inf, 0), free]),
    )
    fixed = np.repeat([IMAGE_PENALTY, RESCALING_PENALTY], loss.outputs)
    best = regression.best_of([np.append(fixed, np.where(is_bend, np.inf, each)) for each in CORRECTION_PENALTIES])

    weight, bias = regression.fit(best.penalties)
    of_scores, of_known, correction = np.split(weight, [loss.outputs, 2 * loss.outputs])
    rescaling = 1 + of_known.diagonal()
    model = CovariateModel(
        codings=alone.codings,
        weight=(rescaling[:, None] * np.array(alone.weight) + correction.T).tolist(),
        bias=(rescaling * alone.bias + bias).tolist(),
        image_weight=(of_scores.diagonal() / spread).tolist(),
    )
    return FittedCovariates(model, HeldOut(held, best.outputs, images.labels))


def _deal(target: Target, labels: Array, patients: Array) -> Array:
    return deal_patients(patients, target.groups(labels.tolist())[1], PARTS)
