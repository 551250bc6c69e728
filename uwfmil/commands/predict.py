"""`uwfmil predict`: stored models on new images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.folders import make_picture_folder, without_suffix
from uwfmil.cohort.listing import read_listing
from uwfmil.cohort.outcomes import parsed_labels, written_labels
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.cohort.tables import TABLE_SUFFIXES
from uwfmil.core.arrays import Array
from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json, atomic_write, file_name
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress, say
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.reasons import NO_FILE, Reason, Rejected
from uwfmil.imaging.repeats import components, equal_pairs
from uwfmil.imaging.settings import Decoding, Images
from uwfmil.method import Method
from uwfmil.mil.saved.ensemble import Ensemble, Prediction
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.stats.bootstrap import Estimate, Resampler, Tested
from uwfmil.stats.metrics import Scored
from uwfmil.targets.base import Label, Target

RESAMPLES = 1000


@dataclass
class PredictionTable:
    columns: list[str]
    rows: list[Json]  # one for each image that was asked for, in order
    rejected: list[Reason] = field(default_factory=list)
    scores: dict[str, Estimate] = field(default_factory=dict)
    scored: int = 0

    def count(self, column: str) -> int:
        return sum(row.get(column, "") != "" for row in self.rows)


def list_inputs(sources: Sequence[Path], spec: Dataset, columns: Sequence[str]) -> Listing:
    """One table, one folder, or any number of files. `columns` are those that held the model's labels."""
    for source in sources:
        if not source.exists():
            raise InputError(f"There is no file or folder {source}; check the path.")
    if len(sources) == 1 and (sources[0].is_dir() or sources[0].suffix.lower() in TABLE_SUFFIXES):
        return read_listing(spec.model_copy(update={"source": str(sources[0])}), labelled=False, optional=columns)
    if any(source.is_dir() or source.suffix.lower() in TABLE_SUFFIXES for source in sources):
        raise InputError("Give one table, one folder, or image files, and not a mixture.")
    return Listing(Path.cwd(), Path.cwd(), [Entry(str(source), str(source.absolute()), 0) for source in sources])


def decoding_changed(trained: Images, changes: Json) -> Images:
    allowed = [f"images.{name}" for name in Decoding.model_fields]
    if wrong := [key for key in changes if key not in allowed]:
        raise InputError(f"{wrong[0]} was fixed when the model was trained; predict can set only {', '.join(allowed)}.")
    return validated(Images, trained.model_dump() | nested(changes).get("images", {}), "Settings")


def predict_listed(
    ensemble: Ensemble, listing: Listing, spec: Dataset, images: Images, heatmaps: Path | None
) -> PredictionTable:
    card, head = ensemble.card, ensemble.card.method.head
    if heatmaps and not ensemble.has_heatmaps:
        cause = "has no attention, and is from a release that drew nothing else" if head.pool.shows else "has no tiles"
        raise InputError(f"This model {cause}; leave --heatmaps out.")
    truth, shares = _true_labels(listing, spec, card), [f"p_{name}" for name in card.classes]
    columns = ["image", "predicted", *shares, *(["label"] if truth else []), "seen_in_training", "rejected"]
    columns += ["unfamiliar", *(["referable", "referable_probability"] if card.referable else [])]
    table = PredictionTable(columns, [{"image": entry.name} for entry in listing.entries])
    done: dict[int, Prediction] = {}
    with progress("Predicting", len(table.rows)) as show:
        for (index, facts), prediction in ensemble.predict(_canvases(listing, images, table)):
            done[index], row = prediction, table.rows[index]
            row["predicted"] = card.target.cell(prediction.predicted)
            row["seen_in_training"] = "yes" if ensemble.trained_on(facts) else ""
            row.update(zip(shares, prediction.probabilities.tolist(), strict=True))
            row["unfamiliar"] = {True: "yes", False: "no", None: ""}[prediction.is_unfamiliar]
            row.update(_referral(card, prediction) if card.referable else {})
            if heatmaps:
                _draw(listing, listing.entries[index], prediction, images, card.method, heatmaps)
            show(index + 1, "")
    for index, label in truth.items():
        table.rows[index]["label"] = card.target.cell(label)
    if scorable := {index: prediction for index, prediction in done.items() if index in truth}:
        table.scores, table.scored = _score(card.target, listing, truth, scorable), len(scorable)
    return table


def _true_labels(listing: Listing, spec: Dataset, card: ModelCard) -> dict[int, Label]:
    """From the model's own columns, a label column, or folders if every one of them is named for a class."""
    first, target = listing.entries[0], card.target
    has_own = not spec.label_column and first.cells.keys() == set(card.columns)
    if first.row:
        texts = written_labels(listing, TargetSettings(columns=card.columns if has_own else []).over(spec))[1]
    else:
        texts = spec.relabelled([entry.name.partition("/")[0] for entry in listing.entries])
        found = set(filter(None, texts))
        if not card.classes or (others := sorted(text for text in found if target.parse(text) is None)):
            if card.classes and len(others) < len(found):
                say(f"Nothing is scored, because {listed(others, 3)} is not a class's folder; see --map and --drop.")
            return {}
    return {index: label for index, label in enumerate(parsed_labels(listing, texts, target)) if label is not None}


def _canvases(listing: Listing, images: Images, table: PredictionTable) -> Iterator[tuple[tuple[int, Json], Array]]:
    """Each usable image's number and facts, and its pixels. The others' rows get a reason."""

    def load(entry: Entry) -> Canvas | Reason:
        try:
            canvas = load_canvas(path := Path(listing.path(entry)), images) if entry.file else None
        except Rejected as rejection:
            return rejection.reason
        return canvas._replace(facts={**canvas.facts, "sha256": hash_file(path)}) if canvas else NO_FILE

    for index, loaded in enumerate(map_ahead(load, listing.entries, min(cores(), 8))):
        if isinstance(loaded, Reason):
            table.rows[index]["rejected"] = str(loaded)
            table.rejected.append(loaded)
        else:
            yield (index, loaded.facts), loaded.pixels


def _score(
    target: Target, listing: Listing, truth: dict[int, Label], done: dict[int, Prediction]
) -> dict[str, Estimate]:
    groups = components(len(done), equal_pairs([listing.entries[row].patient.casefold() for row in done]))
    predicted, shares = [each.predicted for each in done.values()], [each.probabilities for each in done.values()]
    scored = Scored(np.array([truth[row] for row in done]), np.array(predicted), np.array(shares))
    resampler = Resampler(np.array(groups), rows := np.arange(len(done)), RESAMPLES)
    resampled = resampler.scores(target.scores, Tested(rows, scored))
    return {metric: resampler.interval(values) for metric, values in resampled.items()}


def _referral(card: ModelCard, prediction: Prediction) -> Json:
    said = np.array([prediction.predicted])
    (answers,) = card.target.questions(Scored(said, said, prediction.probabilities[None]), card.referable).values()
    if card.referral_threshold is not None:
        answers = answers.at(card.referral_threshold)
    return {"referable": "yes" if answers.predicted[0] else "no", "referable_probability": float(answers.score[0])}


def _draw(listing: Listing, entry: Entry, prediction: Prediction, images: Images, method: Method, folder: Path) -> None:
    """Its views side by side, each over its legend."""
    from uwfmil.report.drawing.heatmaps import VIEWS, backdrop, legend_strip, overlay

    assert prediction.tiles is not None
    grey, layout, views = backdrop(listing.path(entry), images, 768), prediction.layout, []
    for view in VIEWS[method.head.pool.shows]:
        picture = overlay(grey, prediction.tiles, layout.coords, method.tiles.size, layout.canvas, view)
        views.append(np.vstack([picture, legend_strip(view, picture.shape[1])]))
    make_picture_folder(folder)
    with atomic_write(folder / f"{file_name(without_suffix(entry.name))}-{key_of(entry.name)[:6]}.png") as draft:
        Image.fromarray(np.hstack(views)).save(draft, "PNG")
