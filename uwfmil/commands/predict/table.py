"""Predicts the listed examples, and scores the predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.commands.predict.examples import load_examples
from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.messages import progress
from uwfmil.imaging.reasons import Reason
from uwfmil.imaging.repeats import components, equal_pairs
from uwfmil.imaging.settings import Decoding, Images
from uwfmil.mil.saved.ensemble import Ensemble, LoadedExample, Prediction
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.stats.bootstrap import Estimate, Resampler, Tested
from uwfmil.stats.metrics import Scored
from uwfmil.targets.base import Target

RESAMPLES = 1000
YES_NO = {True: "yes", False: "no", None: ""}


@dataclass
class PredictionTable:
    """The table that `predict` writes, and the scores of its labelled rows."""

    columns: list[str]
    rows: list[Json]  # one for each example that was asked for, in order
    rejected: list[Reason] = field(default_factory=list)  # one for each image that could not be used
    scores: dict[str, Estimate] = field(default_factory=dict)
    scored: int = 0  # examples
    scored_on_training_images: bool = False  # as they are only where no other image has a label

    def count(self, column: str, value: str | None = None) -> int:
        """The rows that have this value, or that have any."""
        cells = [row.get(column, "") for row in self.rows]
        if value is None:
            return len(cells) - cells.count("")
        return cells.count(value)


def with_decoding_changes(trained: Images, changes: Json) -> Images:
    """A model's image settings after --set, which may change how a file is decoded and nothing else."""
    allowed = [f"images.{name}" for name in Decoding.model_fields]
    for key in changes:
        if key not in allowed:
            raise InputError(f"{key} was fixed when the model was trained; predict can set only {', '.join(allowed)}.")
    return validated(Images, trained.model_dump() | nested(changes).get("images", {}), "Settings")


def predict_table(
    ensemble: Ensemble,
    examples: Sequence[Example],
    images: Images,
    on_prediction: Callable[[LoadedExample, Prediction], None] | None = None,
) -> PredictionTable:
    card = ensemble.card
    rows: list[Json] = [{"image": example.name} for example in examples]
    for cells, example in zip(rows, examples, strict=True):
        if example.label is not None:
            cells["label"] = card.target.cell(example.label)
    table = PredictionTable(_columns(card, has_labels=any("label" in cells for cells in rows)), rows)

    labelled: dict[int, Prediction] = {}
    rejected: dict[int, list[tuple[ImageFile, Reason]]] = {}
    with progress("Predicting", len(rows)) as show:
        for loaded, prediction in ensemble.predict(load_examples(examples, images, rejected)):
            is_seen = any(ensemble.trained_on(canvas.facts) for canvas in loaded.canvases)
            rows[loaded.row] |= _cells(card, prediction)
            rows[loaded.row]["seen_in_training"] = "yes" if is_seen else ""
            if loaded.example.label is not None:
                labelled[loaded.row] = prediction
            if on_prediction:
                on_prediction(loaded, prediction)
            show(loaded.row + 1, "")
    for row, faults in rejected.items():
        rows[row]["rejected"] = _rejection_text(examples[row], faults)
        table.rejected += [reason for _, reason in faults]

    # Scores on images that the model trained on flatter it, so they are never mixed with those on new images.
    unseen = {index: prediction for index, prediction in labelled.items() if not rows[index]["seen_in_training"]}
    if unseen:
        labelled = unseen
    if labelled:
        table.scored_on_training_images = not unseen
        table.scores = _scores(card.target, examples, labelled)
        table.scored = len(labelled)
    return table


def _columns(card: ModelCard, *, has_labels: bool) -> list[str]:
    columns = ["image", "predicted", *(f"p_{name}" for name in card.classes)]
    if has_labels:
        columns.append("label")
    columns += ["seen_in_training", "rejected", "unfamiliar"]
    if card.referable:
        columns += ["referable", "referable_probability"]
    return columns


def _cells(card: ModelCard, prediction: Prediction) -> Json:
    cells: Json = {"predicted": card.target.cell(prediction.predicted), "unfamiliar": YES_NO[prediction.is_unfamiliar]}
    for name, probability in zip(card.classes, prediction.probabilities.tolist(), strict=True):
        cells[f"p_{name}"] = probability
    if card.referable:
        cells |= _referral(card, prediction)
    return cells


def _referral(card: ModelCard, prediction: Prediction) -> Json:
    predicted = np.array([prediction.predicted])
    # The truth is unknown, and has no part in the answer.
    scored = Scored(predicted, predicted, prediction.probabilities[None])
    (answers,) = card.target.questions(scored, card.referable).values()
    if card.referral_threshold is not None:
        answers = answers.at(card.referral_threshold)
    return {"referable": YES_NO[bool(answers.predicted[0])], "referable_probability": float(answers.score[0])}


def _rejection_text(example: Example, faults: list[tuple[ImageFile, Reason]]) -> str:
    if len(example.images) == 1:
        return str(faults[0][1])
    return " + ".join(f"{image.name}: {reason}" for image, reason in faults)


def _scores(target: Target, examples: Sequence[Example], predictions: dict[int, Prediction]) -> dict[str, Estimate]:
    """With intervals from resampling patients."""
    scored = Scored(
        np.array([examples[index].label for index in predictions]),
        np.array([prediction.predicted for prediction in predictions.values()]),
        np.array([prediction.probabilities for prediction in predictions.values()]),
    )
    patients = [examples[index].patient.casefold() for index in predictions]
    groups = components(len(patients), equal_pairs(patients))
    rows = np.arange(len(predictions))
    resampler = Resampler(np.array(groups), rows, RESAMPLES)
    resampled = resampler.scores(target.scores, Tested(rows, scored))
    return {metric: resampler.interval(values) for metric, values in resampled.items()}
