"""Predicts the listed examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.units import identifying_cells, identifying_columns
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.core.messages import progress
from uwfmil.imaging.reasons import Reason
from uwfmil.mil.saved.ensemble import Prediction
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.mil.saved.site_distance import SiteDistance
from uwfmil.report.results.site import KeptPrediction, Site
from uwfmil.stats.metrics import Scored
from uwfmil.workflows.predict.reading import ExampleReader, ReadExample
from uwfmil.workflows.predict.settings import SiteSettings

KEPT_FACTS = ("sha256", "digest", "burned_in")
USED_FELLOW_EYE = "used_fellow_eye"
YES_NO = {True: "yes", False: "no", None: ""}

Draw = Callable[[ReadExample], None]  # draws the heatmaps of an example that has a usable image


@dataclass
class PredictionTable:
    """The table that `predict` writes, and the predictions behind it."""

    examples: Sequence[Example]
    columns: list[str]
    rows: list[Json]  # one for each example that was asked for, in order
    rejected: list[Reason] = field(default_factory=list)  # one for each image that could not be used
    first_reasons: dict[int, Reason] = field(default_factory=dict)  # by row, for those that have such an image
    graded: dict[int, KeptPrediction] = field(default_factory=dict)  # by row
    distance: SiteDistance = field(default_factory=SiteDistance)  # of the examples that are new to the model

    def count(self, column: str, value: str) -> int:
        return sum(row.get(column) == value for row in self.rows)

    def site(self, card: ModelCard, spec: Dataset, settings: SiteSettings) -> Site:
        """What is scored and reported."""
        distance = self.distance.value()
        return Site(card, spec, self.examples, self.graded, self.first_reasons, distance, **settings._asdict())


class _Usable(NamedTuple):
    """What is kept of an example between the networks and the decision. Its pixels and features are not."""

    head_outputs: Array  # [heads, outputs]
    is_unfamiliar: bool | None
    is_seen: bool
    images: list[ImageFile]
    facts: list[Json]


def predict_table(
    reader: ExampleReader, examples: Sequence[Example], spec: Dataset, draw: Draw | None = None
) -> PredictionTable:
    ensemble = reader.ensemble
    table = _empty_table(ensemble.card, examples, spec)
    if ensemble.uses_fellow_eye:
        table.columns.append(USED_FELLOW_EYE)
    usable = _run_networks(reader, table, draw)
    if not usable:
        return table

    rows = sorted(usable)
    head_outputs = np.array([usable[row].head_outputs for row in rows])
    for row, prediction in zip(rows, ensemble.predict([examples[row] for row in rows], head_outputs), strict=True):
        own = usable[row]
        table.rows[row] |= _cells(ensemble.card, prediction)
        table.rows[row]["unfamiliar"] = YES_NO[own.is_unfamiliar]
        table.rows[row]["seen_in_training"] = "yes" if own.is_seen else ""
        if ensemble.uses_fellow_eye:
            table.rows[row][USED_FELLOW_EYE] = YES_NO[prediction.used_fellow_eye]
        table.graded[row] = KeptPrediction(
            prediction.predicted, prediction.probabilities, prediction.outputs, own.is_seen, own.images, own.facts
        )
    return table


def _empty_table(card: ModelCard, examples: Sequence[Example], spec: Dataset) -> PredictionTable:
    rows: list[Json] = [{"image": example.name, **identifying_cells(example, spec)} for example in examples]
    for cells, example in zip(rows, examples, strict=True):
        if example.label is not None:
            cells["label"] = card.target.cell(example.label)
            cells |= card.target.label_cells(example.label)
    columns = _columns(card, has_labels=any("label" in cells for cells in rows))
    return PredictionTable(examples, columns + identifying_columns(spec), rows)


def _run_networks(reader: ExampleReader, table: PredictionTable, draw: Draw | None) -> dict[int, _Usable]:
    """By row. The images that cannot be used, and the site's distance, are noted in `table`."""
    patients = _patient_numbers(table.examples)
    usable = {}
    faults = {}
    with progress("Predicting", len(table.examples)) as show:
        for done, read in enumerate(reader.read(table.examples, needs_canvases=bool(draw)), start=1):
            show(done, "")
            if read.faults:
                faults[read.row] = read.faults
            results = read.reading.results
            if results is None:
                continue
            facts = [{name: image.get(name) for name in KEPT_FACTS} for image in read.reading.facts]
            is_seen = any(map(reader.ensemble.trained_on, facts))
            usable[read.row] = _Usable(results.outputs, results.is_unfamiliar, is_seen, read.images, facts)
            if results.offset is not None and not is_seen:
                table.distance.add(patients[read.row], results.offset)
            if draw:
                draw(read)

    for row, own in sorted(faults.items()):
        table.rows[row]["rejected"] = _rejection_text(table.examples[row], own)
        table.rejected += [reason for _, reason in own]
        table.first_reasons[row] = own[0][1]
    return usable


def _patient_numbers(examples: Sequence[Example]) -> list[int]:
    """In the order of the rows, which is not that in which they are read. One with no id is a patient to itself."""
    numbers: dict[str | int, int] = {}
    return [numbers.setdefault(example.patient.casefold() or row, len(numbers)) for row, example in enumerate(examples)]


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
    cells: Json = {"predicted": card.target.cell(prediction.predicted)}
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
