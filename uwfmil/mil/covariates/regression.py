"""A penalised linear model on any target's own loss: logistic, multinomial or linear regression, or hazards."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize

from uwfmil.core.arrays import Array
from uwfmil.targets.losses import Loss

BIAS_PENALTY = 0.01  # too small to matter, except that it keeps the bias finite where a class has no example


class Linear(NamedTuple):
    """A fitted linear model."""

    weight: Array  # [terms, outputs]
    bias: Array  # [outputs]

    def __call__(self, terms: Array) -> Array:
        return terms @ self.weight + self.bias


class Validated(NamedTuple):
    """How a set of penalties did in cross-validation."""

    loss: float
    penalties: Array
    outputs: Array  # [examples, outputs]: each from a fit without its patient


@dataclass(frozen=True)
class CovariateRegression:
    """The problem: outputs = offset + terms × weight + bias, with each weight between its bounds."""

    loss: Loss
    terms: Array  # [examples, terms]
    wanted: Array  # from `loss.wanted`
    parts: Array  # [examples]: the part of the cross-validation that each is in
    offset: Array  # [examples, outputs]
    lowest: Array | float = -np.inf  # [terms, outputs]
    highest: Array | float = np.inf

    def fit(self, penalties: Array, rows: Array | slice = slice(None)) -> Linear:
        """Minimises the summed loss, plus half of each term's penalty times its squared weights.

        An infinite penalty leaves a term out.
        """
        is_used = np.isfinite(penalties)
        shape = (len(penalties), self.loss.outputs)
        terms = self.terms[rows][:, is_used]
        centre = terms.mean(axis=0)
        design = np.column_stack([terms - centre, np.ones(len(terms))])  # the last weight is the bias
        penalty = np.append(penalties[is_used], BIAS_PENALTY)[:, None]
        offset = self.offset[rows]
        wanted = self.wanted[rows]

        def objective(flat: Array) -> tuple[float, Array]:
            weight = flat.reshape(-1, self.loss.outputs)
            loss, slope = self._loss_and_slope(offset + design @ weight, wanted)
            total = loss + float((penalty * weight**2).sum()) / 2
            return total / len(design), (design.T @ slope + penalty * weight).ravel() / len(design)

        def with_free_bias(bound: Array | float, free: float) -> Array:
            return np.append(np.broadcast_to(bound, shape)[is_used], [free] * self.loss.outputs)

        bounds = Bounds(with_free_bias(self.lowest, -np.inf), with_free_bias(self.highest, np.inf))
        start = np.zeros(design.shape[1] * self.loss.outputs)
        found = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(-1, self.loss.outputs)
        weight = np.zeros(shape)
        weight[is_used] = found[:-1]
        return Linear(weight, found[-1] - centre @ found[:-1])

    def validate(self, penalties: Array) -> Validated:
        outputs = self.offset.copy()
        for part in np.unique(self.parts):
            is_held = self.parts == part
            if not is_held.all():
                outputs[is_held] += self.fit(penalties, ~is_held)(self.terms[is_held])
        loss, _ = self._loss_and_slope(outputs, self.wanted)
        return Validated(loss, penalties, outputs)

    def best_of(self, candidates: list[Array]) -> Validated:
        """Of equals, the first."""
        return min(map(self.validate, candidates), key=lambda validated: validated.loss)

    def _loss_and_slope(self, outputs: Array, wanted: Array) -> tuple[float, Array]:
        """The summed loss, and its gradient by the outputs."""
        tracked = torch.from_numpy(outputs).requires_grad_()
        weights = torch.ones(len(outputs), 1, dtype=torch.float64)
        loss = self.loss(tracked, torch.from_numpy(wanted), weights).sum()
        (slope,) = torch.autograd.grad(loss, tracked)
        return loss.item(), slope.numpy()
