"""A Cox model with a ridge penalty, which is chosen by cross-validation over patients.

It is fitted to the principal components of the standardised features. They leave a ridge penalty as it is, and make
the Hessian nearly diagonal, so that L-BFGS needs few steps however many features there are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.ridge import Ridge, scale_of
from uwfmil.stats.survival.likelihood import RiskSets

# Each is multiplied by the number of features, which is the scale of a standardised row's squared length.
PENALTIES = np.geomspace(300, 0.003, 16)
HOPELESS = 10  # once the held-out log likelihood is this far below the best, no weaker penalty is tried
INNER_FOLDS = 5
MAX_STEPS = 200  # of L-BFGS
BLOCK = 2048  # rows that are read at once
MAX_SAMPLE = 10_000  # rows from which the components are found
MAX_CELLS = 200_000_000  # rows × components that are held: 800 MB. Past that, the smallest components are left out


class _Components(NamedTuple):
    """The principal components of some standardised features."""

    mean: Array  # [features]
    axes: Array  # [features, components]: from centred features, as they were given

    def of(self, features: Array) -> Array:
        return (features - self.mean).astype(np.float32) @ self.axes


class _Subset(NamedTuple):
    """The rows that one model is fitted to."""

    rows: Array
    risk_sets: RiskSets


class _PenaltyTrial(NamedTuple):
    """What the inner folds gave under one penalty."""

    loss: float  # of all the held-out risks together
    penalty: float
    weights: Array  # [components, folds]
    held_out: Array  # [rows]


def fit_cox(
    read: Callable[[Array], Array],
    outcomes: Array,
    groups: Array,
    penalties: Sequence[float] | Array = PENALTIES,
    *,
    standardise: bool = True,
) -> Ridge:
    """`read` gives the features of some rows, and reads each once. `penalties` go from the strongest down.

    Every row trains, and every row has a held-out risk, from the inner fold that left its group out.
    """
    components, x = _read_components(read, len(outcomes), standardise)
    fold_of = _inner_folds(outcomes, groups)
    training_rows = [np.flatnonzero(fold_of != fold) for fold in range(fold_of.max() + 1)]
    folds = [_Subset(rows, RiskSets(outcomes[rows])) for rows in training_rows]
    whole = _Subset(np.arange(len(x)), RiskSets(outcomes))
    variances = np.einsum("rc,rc->c", x, x, dtype=np.float64) / len(x)

    trials = []
    weights = np.zeros((x.shape[1], len(folds)))
    for penalty in np.array(penalties) * len(components.mean):
        weights = _minimise(x, variances, folds, penalty, start=weights)
        held_out = (x @ weights.astype(np.float32))[whole.rows, fold_of].astype(np.float64)
        loss, _ = whole.risk_sets.loss_and_gradient(held_out)
        trials.append(_PenaltyTrial(loss, float(penalty), weights, held_out))
        best = min(trials, key=lambda trial: trial.loss)
        if loss > best.loss + HOPELESS:
            break

    final = _minimise(x, variances, [whole], best.penalty, start=best.weights.mean(axis=1, keepdims=True))
    weight = (components.axes @ final).T
    return Ridge(weight, -weight @ components.mean, best.penalty, whole.rows, best.held_out[:, None])


def _read_components(read: Callable[[Array], Array], count: int, standardise: bool) -> tuple[_Components, Array]:
    """The components, and every row's values of them: [rows, components]."""
    sample = np.sort(np.random.default_rng(0).permutation(count)[:MAX_SAMPLE])
    features = read(sample)
    components = _principal_components(features, MAX_CELLS // count, standardise)

    x = np.empty((count, components.axes.shape[1]), np.float32)
    x[sample] = components.of(features)
    others = np.setdiff1d(np.arange(count), sample)
    for start in range(0, len(others), BLOCK):
        rows = others[start : start + BLOCK]
        x[rows] = components.of(read(rows))
    return components, x


def _principal_components(features: Array, limit: int, standardise: bool) -> _Components:
    mean = features.mean(axis=0, dtype=np.float64)
    scale = scale_of(features.std(axis=0, dtype=np.float64), standardise)
    x = (features - mean) / scale
    has_few_rows = len(x) < x.shape[1]  # so that XXᵀ is the smaller matrix
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T if has_few_rows else x.T @ x)
    kept = np.flatnonzero(eigenvalues > 1e-10 * max(eigenvalues[-1], 1))[-limit:]
    axes = eigenvectors[:, kept]
    if has_few_rows:
        axes = x.T @ axes / np.sqrt(eigenvalues[kept])
    return _Components(mean, (axes / scale[:, None]).astype(np.float32))


def _inner_folds(outcomes: Array, groups: Array) -> Array:
    """Each row's fold. Groups are dealt out in order of their events and times, so that the folds are alike."""
    _, group_of = np.unique(groups, return_inverse=True)
    sizes = np.bincount(group_of)
    mean_times, event_shares = (np.bincount(group_of, column) / sizes for column in outcomes.T)
    rank = np.argsort(np.lexsort((mean_times, event_shares)))
    return (rank % INNER_FOLDS)[group_of]


def _minimise(x: Array, variances: Array, subsets: Sequence[_Subset], penalty: float, start: Array) -> Array:
    """The weights of a model for each subset: [components, subsets]. They are fitted together, to share passes of x."""
    from scipy.optimize import minimize

    if not start.size:  # no feature varies
        return start
    # A fold's penalty shrinks with its rows, so that its risks have the spread that the final model's will.
    penalties = penalty * np.array([len(subset.rows) for subset in subsets]) / len(x)
    # Near the Hessian's diagonal. In units of its square root, the loss is about equally steep in every direction.
    events = np.array([len(subset.risk_sets.events) for subset in subsets])
    unit = 1 / np.sqrt(variances[:, None] * events + penalties)

    def loss_and_gradient(flat: Array) -> tuple[float, Array]:
        weights = unit * flat.reshape(start.shape)
        risks = x @ weights.astype(np.float32)  # [rows, subsets]
        total = float((penalties * weights**2).sum()) / 2
        by_risk = np.zeros_like(risks)
        for column, (rows, risk_sets) in enumerate(subsets):
            loss, by_risk[rows, column] = risk_sets.loss_and_gradient(risks[rows, column])
            total += loss
        gradient = (by_risk.T @ x).T + penalties * weights
        return total, (unit * gradient).ravel()

    # A unit is about one standard error, so this stops within a thousandth of that.
    options = {"maxiter": MAX_STEPS, "gtol": 1e-3, "ftol": 0}
    found = minimize(loss_and_gradient, (start / unit).ravel(), jac=True, method="L-BFGS-B", options=options)
    return unit * found.x.reshape(start.shape)
