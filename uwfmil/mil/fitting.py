"""`fit`: the one way in to every solver."""

from collections.abc import Callable

import torch

from uwfmil.mil.examples import BagSource
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.fellow_eye import with_fellow_eye
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Fitted, Problem
from uwfmil.mil.ridge import fit_by_ridge
from uwfmil.mil.selection import fit_by_selection
from uwfmil.mil.trainer import Trainer


def _fit_by_gradient(model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> Fitted:
    trainer = FastHeadTrainer if FastHeadTrainer.suits(problem.method) else Trainer
    return trainer(model, bags, problem, checkpointing).fit()


# By the name of the solver, in heads/solvers.py.
FITTERS: dict[str, Callable[[MilModel, BagSource, Problem, Checkpointing], Fitted]] = {
    "gradient": _fit_by_gradient,
    "ridge": fit_by_ridge,
    "select": fit_by_selection,
}


def fit(model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> Fitted:
    """Leaves the fitted weights in the model."""
    settings = problem.method.head
    if settings.standardise:
        model.standardise_on(bags.read(problem.train.rows))
    # A head that fits its training set has gradients so small that a CPU handles them many times slower.
    torch.set_flush_denormal(True)
    try:
        fitted = FITTERS[settings.solver.name](model, bags, problem, checkpointing)
    finally:
        torch.set_flush_denormal(False)
    if settings.fellow_eye:
        return with_fellow_eye(fitted, problem)
    return fitted
