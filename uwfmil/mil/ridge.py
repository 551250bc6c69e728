"""Fits a head's linear layer to fixed features: by ridge regression, or as its target has it."""

import numpy as np
import torch

from uwfmil.core.arrays import Array
from uwfmil.mil.examples import BagSource
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Fitted, HeldOut, Problem
from uwfmil.stats.ridge import Ridge

# Regression on one-hot labels gives outputs near 0 and 1, far too flat to be logits.
LOGIT_SCALE = 4


def fit_by_ridge(model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> Fitted:
    """It takes seconds, so it saves no checkpoint.

    Nothing needs an early stop, so the validation examples train too. Leaving out one patient at a time gives the
    held-out outputs in their stead.
    """
    rows = np.concatenate([problem.train.rows, problem.val.rows])
    labels = np.concatenate([problem.train.labels, problem.val.labels])

    def read_vectors(indices: Array) -> Array:
        return model.vectors(bags.read(rows[indices]))

    ridge = problem.target.fit_linear(read_vectors, labels, problem.groups[rows])
    return adopt_linear_fit(model, ridge, labels, problem)


def adopt_linear_fit(model: MilModel, ridge: Ridge, labels: Array, problem: Problem) -> Fitted:
    """Puts its weights in the head, and fits the decision rule to its held-out outputs."""
    settings = problem.method.head
    loss = settings.solver.loss(problem.target)
    scale = LOGIT_SCALE if loss.gives_logits else 1
    model.head.classifier.weight.data.copy_(torch.from_numpy(scale * ridge.weight))
    model.head.classifier.bias.data.copy_(torch.from_numpy(scale * ridge.bias))

    held_out = HeldOut(ridge.rows, scale * ridge.held_out, labels[ridge.rows])
    calibrate = settings.solver.calibrates(problem.target, settings.calibrate)
    decision = problem.target.decide(held_out.outputs, held_out.labels, loss, calibrate)
    return Fitted(decision, held_out, {"penalty": ridge.penalty, "history": []})
