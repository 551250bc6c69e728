"""One head on all the data. What a validation set would have settled comes from cross-validation."""

from typing import NamedTuple

from uwfmil.core.arrays import Array
from uwfmil.mil.fit import Checkpointing
from uwfmil.mil.saved.model_file import carried_encoder
from uwfmil.mil.training import Run, training_of
from uwfmil.stats.decision import Decider
from uwfmil.stats.metrics import Scored


class OutOfFold(NamedTuple):
    """What the folds' heads gave for the images that each had not seen."""

    outputs: Array
    labels: Array
    epochs: int


class Final(NamedTuple):
    arrays: dict[str, Array]
    decision: Decider
    held_out: Scored  # under that decision


def fit_final(run: Run, folds: OutOfFold, saving: Checkpointing) -> Final:
    training, target, objective = training_of(run), run.problem.target, run.method.head.objective
    if objective == "ridge":  # leaving out one patient at a time is nearer to the final fit than any fold is
        _, outputs, labels = training.fit(saving).held_out
    else:
        training.fit_for(folds.epochs, saving)
        outputs, labels = folds.outputs, folds.labels
    decision = target.recalibrated(target.decide(outputs, labels, objective, False), outputs, labels)
    return Final(training.arrays() | carried_encoder(run.weights), decision, decision.scored(outputs, labels))
