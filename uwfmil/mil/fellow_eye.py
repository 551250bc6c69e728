"""Lets a fitted head use the fellow eye, where its held-out outputs show that this helps."""

import numpy as np

from uwfmil.mil.problem import Fitted, Problem
from uwfmil.stats.fellow_eye import can_fit_blend, fellows_among, fit_blend


def with_fellow_eye(fitted: Fitted, problem: Problem) -> Fitted:
    """A patient's two eyes were held out together, so neither's output has learnt from the other's label."""
    held_out = fitted.held_out
    rows = np.concatenate([problem.train.rows, problem.val.rows])[held_out.indices]
    fellows = fellows_among(rows, problem.fellows)
    groups = problem.groups[rows]
    if not can_fit_blend(fellows, groups):
        return fitted._replace(about=fitted.about | {"fellow_share": None})

    settings = problem.method.head
    target = problem.target
    loss = settings.solver.loss(target)
    blend = fit_blend(held_out.outputs, loss.wanted(held_out.labels), fellows, groups)
    if blend is None:
        return fitted._replace(about=fitted.about | {"fellow_share": [0.0]})

    held_out = held_out._replace(outputs=blend.apply(held_out.outputs, fellows))
    calibrate = settings.solver.calibrates(target, settings.calibrate)
    decision = target.decide(held_out.outputs, held_out.labels, loss, calibrate)
    return Fitted(decision, held_out, fitted.about | {"fellow_share": blend.share.tolist()}, blend)
