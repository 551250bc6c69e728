"""Predicts the listed examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.units import identifying_cells, identifying_columns
from uwfmil.commands.predict.examples import load_examples
from uwfmil.commands.predict.settings import SiteSettings
from uwfmil.core.files import Json
from uwfmil.core.messages import progress
from uwfmil.imaging.reasons import Reason
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import Ensemble, LoadedExample, Prediction
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.mil.saved.site_distance import SiteDistance
from uwfmil.report.results.site import Graded, Site
from uwfmil.stats.metrics import Scored

KEPT_FACTS = ("sha256", "digest", "burned_in")
YES_NO = {True: "yes", False: "no", None: ""}


@dataclass
class PredictionTable:
    """The table that `predict` writes, and the predictions behind it."""

    examples: Sequence[Example]
    columns: list[str]
    rows: list[Json]  # one for each example that was asked for, in order
    rejected: list[Reason] = field(default_factory=list)  # one for each image that could not be used
    first_reasons: dict[int, Reason] = field(default_factory=dict)  # by row, for those that have such an image
    graded: dict[int, Graded] = field(default_factory=dict)  # by row
    distance: SiteDistance = field(default_factory=SiteDistance)  # of the examples that are new to the model

    def count(self, column: str, value: str | None = None) -> int:
        """The rows that have this value, or that have any."""
        cells = [row.get(column, "") for row in self.rows]
        if value is None:
            return len(cells) - cells.count("")
        return cells.count(value)

    def site(self, card: ModelCard, spec: Dataset, settings: SiteSettings) -> Site:
        """What is scored and reported."""
        distance = self.distance.value()
        return Site(card, spec, self.examples, self.graded, self.first_reasons, distance, **settings._asdict())


def predict_table(
    ensemble: Ensemble,
    examples: Sequence[Example],
    spec: Dataset,
    images: Images,
    on_prediction: Callable[[LoadedExample, Prediction], None] | None = None,
) -> PredictionTable:
    card = ensemble.card
    rows: list[Json] = [{"image": example.name, **identifying_cells(example, spec)} for example in examples]
    for cells, example in zip(rows, examples, strict=True):
        if example.label is not None:
            cells["label"] = card.target.cell(example.label)
            cells |= card.target.label_cells(example.label)
    columns = _columns(card, has_labels=any("label" in cells for cells in rows))
    table = PredictionTable(examples, columns + identifying_columns(spec), rows)

    rejected: dict[int, list[tuple[ImageFile, Reason]]] = {}
    with progress("Predicting", len(rows)) as show:
        for loaded, prediction in ensemble.predict(load_examples(examples, images, rejected)):
            is_seen = any(ensemble.trained_on(canvas.facts) for canvas in loaded.canvases)
            rows[loaded.row] |= _cells(card, prediction)
            rows[loaded.row]["seen_in_training"] = "yes" if is_seen else ""
            table.graded[loaded.row] = _graded(loaded, prediction, is_seen)
            if prediction.offset is not None and not is_seen:
                table.distance.add(loaded.example.patient.casefold() or loaded.row, prediction.offset)
            if on_prediction:
                on_prediction(loaded, prediction)
            show(loaded.row + 1, "")
    for row, faults in rejected.items():
        rows[row]["rejected"] = _rejection_text(examples[row], faults)
        table.rejected += [reason for _, reason in faults]
        table.first_reasons[row] = faults[0][1]
    return table


def _graded(loaded: LoadedExample, prediction: Prediction, is_seen: bool) -> Graded:
    facts = [{name: canvas.facts.get(name) for name in KEPT_FACTS} for canvas in loaded.canvases]
    return Graded(prediction.predicted, prediction.probabilities, prediction.outputs, is_seen, loaded.images, facts)


def _columns(card: ModelCard, *, has_labels: bool) -> list[str]:
    columns = ["image", "predicted", *(f"p_{name}" for name in card.classes)]
    if has_labels:
        columns.append("label")
    columns += ["seen_in_training", "rejected", "unfamiliar"]
    if card.referable:
        columns += ["referable", "referable_probability"]
    if card.target.needs_time:
        columns += ["risk", "horizon", "event_probability"]
        if has_labels:
            columns.append("time")
    return columns


def _cells(card: ModelCard, prediction: Prediction) -> Json:
    cells: Json = {"predicted": card.target.cell(prediction.predicted), "unfamiliar": YES_NO[prediction.is_unfamiliar]}
    probabilities = prediction.probabilities.tolist()
    for number, name in enumerate(card.classes):
        cells[f"p_{name}"] = probabilities[number]
    cells |= card.target.prediction_cells(prediction.predicted, probabilities)
    if card.referable:
        cells |= _referral(card, prediction)
    return cells


def _referral(card: ModelCard, prediction: Prediction) -> Json:
    predicted = np.array([prediction.predicted])
    # The truth is unknown, and has no part in the answer.
    scored = Scored(predicted, predicted, prediction.probabilities[None])
    (answers,) = card.answers(scored).values()
    return {"referable": YES_NO[bool(answers.predicted[0])], "referable_probability": float(answers.score[0])}


def _rejection_text(example: Example, faults: list[tuple[ImageFile, Reason]]) -> str:
    if len(example.images) == 1:
        return str(faults[0][1])
    return " + ".join(f"{image.name}: {reason}" for image, reason in faults)
