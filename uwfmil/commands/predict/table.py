"""Predicts the listed images, and scores the predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.commands.predict.inputs import Truth
from uwfmil.core.arrays import Array
from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.reasons import NO_FILE, Reason, Rejected
from uwfmil.imaging.repeats import components, equal_pairs
from uwfmil.imaging.settings import Decoding, Images
from uwfmil.mil.saved.ensemble import Ensemble, Prediction
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.stats.bootstrap import Estimate, Resampler, Tested
from uwfmil.stats.metrics import Scored
from uwfmil.targets.base import Target

RESAMPLES = 1000
MAX_DECODERS = 8  # threads
YES_NO = {True: "yes", False: "no", None: ""}


@dataclass
class PredictionTable:
    """The table that `predict` writes, and the scores of its labelled rows."""

    columns: list[str]
    rows: list[Json]  # one for each image that was asked for, in order
    rejected: list[Reason] = field(default_factory=list)
    scores: dict[str, Estimate] = field(default_factory=dict)
    scored: int = 0  # images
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
    listing: Listing,
    truth: Truth,
    images: Images,
    on_prediction: Callable[[Entry, Prediction], None] | None = None,
) -> PredictionTable:
    card = ensemble.card
    rows: list[Json] = [{"image": entry.name} for entry in listing.entries]
    table = PredictionTable(_columns(card, has_labels=bool(truth.labels)), rows)
    for index, label in truth.labels.items():
        rows[index]["label"] = card.target.cell(label)

    labelled: dict[int, Prediction] = {}
    with progress("Predicting", len(rows)) as show:
        for (index, facts), prediction in ensemble.predict(_canvases(listing, images, table)):
            rows[index] |= _cells(card, prediction)
            rows[index]["seen_in_training"] = "yes" if ensemble.trained_on(facts) else ""
            if index in truth.labels:
                labelled[index] = prediction
            if on_prediction:
                on_prediction(listing.entries[index], prediction)
            show(index + 1, "")

    # Scores on images that the model trained on flatter it, so they are never mixed with those on new images.
    unseen = {index: prediction for index, prediction in labelled.items() if not rows[index]["seen_in_training"]}
    if unseen:
        labelled = unseen
    if labelled:
        table.scored_on_training_images = not unseen
        table.scores = _scores(card.target, listing, truth, labelled)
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


def _canvases(listing: Listing, images: Images, table: PredictionTable) -> Iterator[tuple[tuple[int, Json], Array]]:
    """Each usable image's index and facts, and its pixels. The other images' rows get a reason."""

    def load(entry: Entry) -> Canvas | Reason:
        if not entry.file:
            return NO_FILE
        path = Path(listing.path(entry))
        try:
            canvas = load_canvas(path, images)
        except Rejected as rejection:
            return rejection.reason
        return canvas._replace(facts={**canvas.facts, "sha256": hash_file(path)})

    for index, loaded in enumerate(map_ahead(load, listing.entries, min(cores(), MAX_DECODERS))):
        if isinstance(loaded, Reason):
            table.rows[index]["rejected"] = str(loaded)
            table.rejected.append(loaded)
        else:
            yield (index, loaded.facts), loaded.pixels


def _scores(target: Target, listing: Listing, truth: Truth, predictions: dict[int, Prediction]) -> dict[str, Estimate]:
    """With intervals from resampling patients."""
    scored = Scored(
        np.array([truth.labels[index] for index in predictions]),
        np.array([prediction.predicted for prediction in predictions.values()]),
        np.array([prediction.probabilities for prediction in predictions.values()]),
    )
    patients = [listing.entries[index].patient.casefold() for index in predictions]
    groups = components(len(patients), equal_pairs(patients))
    rows = np.arange(len(predictions))
    resampler = Resampler(np.array(groups), rows, RESAMPLES)
    resampled = resampler.scores(target.scores, Tested(rows, scored))
    return {metric: resampler.interval(values) for metric, values in resampled.items()}
