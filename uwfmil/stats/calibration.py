"""How well probabilities are calibrated, and putting them right."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.decision import TEMPERATURES, Decision, log_loss
from uwfmil.stats.screening import MIN_PROBABILITY, Answers

Sums = Callable[[Array], Array]  # [cases, values] to their totals in the sample, and then in each resample


def calibration(answers: Answers, sums: Sums) -> dict[str, Array]:
    """The slope of the outcome on the logit, and the intercept with that slope held at 1."""
    sure = np.clip(answers.score, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    logit, ones, positive = np.log(sure / (1 - sure)), np.ones(len(sure)), answers.positive
    undefined = sums(ones[:, None])[:, 0] * np.nan
    if positive.all() or not positive.any():
        return {"calibration_slope": undefined, "calibration_intercept": undefined}
    yes, no = logit[positive], logit[~positive]
    overlap = yes.min() < no.max() and no.min() < yes.max()  # without any, the best slope is infinite
    slope = _logistic(np.c_[ones, logit], 0 * ones, positive, sums)[:, 1] if overlap else undefined
    return {"calibration_slope": slope, "calibration_intercept": _logistic(ones[:, None], logit, positive, sums)[:, 0]}


def _logistic(x: Array, offset: Array, positive: Array, sums: Sums) -> Array:
    """The sample's coefficients, then each resample's by one Newton step from them: a full fit of each is slow."""
    from scipy.optimize import minimize
    from scipy.special import expit

    def loss(coefficients: Array) -> tuple[float, Array]:
        logits = x @ coefficients + offset
        return np.mean(np.logaddexp(0, logits) - positive * logits), x.T @ (expit(logits) - positive) / len(x)

    fitted = minimize(loss, np.zeros(width := x.shape[1]), jac=True, method="BFGS", options={"gtol": 1e-9}).x
    expected = expit(x @ fitted + offset)
    curvature = (x[:, :, None] * x[:, None, :]).reshape(len(x), -1) * (expected * (1 - expected))[:, None]
    gradients, hessians = sums(x * (positive - expected)[:, None]), sums(curvature).reshape(-1, width, width)
    steps = (np.linalg.pinv(hessians) @ gradients[:, :, None])[:, :, 0]
    return fitted + steps - steps[0]


def recalibrated(decision: Decision, outputs: Array, truth: Array) -> Decision:
    """With a temperature and an offset for each class. The offsets undo the class weights of training."""
    from scipy.optimize import minimize

    slopes = decision.slopes or ([0.0, 1.0] if outputs.shape[1] == 1 else [1.0] * outputs.shape[1])
    offsets = np.array(decision.offsets or np.zeros(len(slopes)))

    def trial(values: Array) -> Decision:
        temperature = float(np.exp(values[0]))
        shifted = offsets + temperature * values[1:]
        return replace(decision, temperature=temperature, slopes=slopes, offsets=shifted.tolist())

    def loss(values: Array) -> float:
        # The penalty holds the offset of a class that has no images.
        return log_loss(trial(values).probabilities(outputs), truth) + 0.01 * float(values[1:] @ values[1:]) / len(
            truth
        )

    bounds = [tuple(np.log(TEMPERATURES[[0, -1]])), *[(None, None)] * len(slopes)]
    return trial(minimize(loss, np.zeros(1 + len(slopes)), bounds=bounds).x)
