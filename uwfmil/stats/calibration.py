"""How well probabilities are calibrated."""

from collections.abc import Callable

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.screening import MIN_PROBABILITY, Answers

Sums = Callable[[Array], Array]  # from [cases, values] to their totals in the sample, and then in each resample


def calibration(answers: Answers, sums: Sums) -> dict[str, Array]:
    """The slope of the outcome on the logit, and the intercept with that slope held at 1."""
    positive = answers.positive
    probability = np.clip(answers.score, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    logit = np.log(probability / (1 - probability))
    ones = np.ones((len(logit), 1))
    undefined = sums(ones)[:, 0] * np.nan
    if positive.all() or not positive.any():
        return {"calibration_slope": undefined, "calibration_intercept": undefined}

    intercept = _logistic_regression(ones, logit, positive, sums)[:, 0]
    slope = undefined  # where the classes do not overlap, the best slope is infinite
    if logit[positive].min() < logit[~positive].max() and logit[~positive].min() < logit[positive].max():
        slope = _logistic_regression(np.c_[ones, logit], np.zeros(len(logit)), positive, sums)[:, 1]
    return {"calibration_slope": slope, "calibration_intercept": intercept}


def _logistic_regression(x: Array, offset: Array, positive: Array, sums: Sums) -> Array:
    """The sample's coefficients, then each resample's by one Newton step from them: a full fit of each is slow."""
    from scipy.optimize import minimize
    from scipy.special import expit

    cases, width = x.shape

    def loss_and_gradient(coefficients: Array) -> tuple[float, Array]:
        logits = x @ coefficients + offset
        loss = np.mean(np.logaddexp(0, logits) - positive * logits)
        gradient = x.T @ (expit(logits) - positive) / cases
        return loss, gradient

    fitted = minimize(loss_and_gradient, np.zeros(width), jac=True, method="BFGS", options={"gtol": 1e-9}).x
    expected = expit(x @ fitted + offset)
    outer_products = (x[:, :, None] * x[:, None, :]).reshape(cases, -1)
    curvature = outer_products * (expected * (1 - expected))[:, None]
    gradients = sums(x * (positive - expected)[:, None])  # [resamples, width]
    hessians = sums(curvature).reshape(-1, width, width)
    steps = (np.linalg.pinv(hessians) @ gradients[:, :, None])[:, :, 0]
    return fitted + steps - steps[0]
