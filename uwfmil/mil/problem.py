"""What every solver is given, and what it gives back."""

from pathlib import Path
from typing import NamedTuple

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.core.stop import Stop
from uwfmil.method import Method
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.fellow_eye import FellowBlend, Fellows
from uwfmil.targets.base import Target


class Part(NamedTuple):
    """The training or the validation examples of a fold."""

    rows: Array  # their numbers in the cohort
    labels: Array


class Problem(NamedTuple):
    """What a model is fitted to. It has no test examples, so no solver can learn from them."""

    method: Method
    target: Target
    train: Part
    val: Part
    groups: Array  # for each example of the cohort, a number that a patient's examples share
    seed: int
    fellows: Fellows = ()  # for each example of the cohort, the rows of its fellow eye, where the method uses them


class Checkpointing(NamedTuple):
    """Where and when a solver saves its progress."""

    path: Path
    seconds: float  # between saves
    stop: Stop  # it saves and stops when this asks


class HeldOut(NamedTuple):
    """The outputs that a decision rule was fitted to, each from a model that had not trained on that example."""

    indices: Array  # among the training examples and then the validation ones
    outputs: Array
    labels: Array


class Fitted(NamedTuple):
    """A solver's result, beside the weights that it leaves in the model."""

    decision: DecisionRule
    held_out: HeldOut
    about: Json  # how the fit went, for the report
    fellow_blend: FellowBlend | None = None  # it comes between the model's outputs and the decision


def prediction_arrays(decision: DecisionRule, test_outputs: Array, held_out: HeldOut) -> dict[str, Array]:
    """What every run's outputs file has, whatever was fitted. The report reads them by these names."""
    return {
        "outputs": test_outputs,
        "probabilities": decision.probabilities(test_outputs),
        "predicted": decision.predicted(test_outputs),
        "held_places": held_out.indices,
        "held_outputs": held_out.outputs,
        "held_probabilities": decision.probabilities(held_out.outputs),
        "held_predicted": decision.predicted(held_out.outputs),
    }
