"""`uwfmil predict`: stored models on new images."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from uwfmil.cohort import labels
from uwfmil.cohort.canvas import Canvas, load_canvas
from uwfmil.cohort.cohort import NO_FILE, class_numbers
from uwfmil.cohort.folders import make_picture_folder, without_suffix
from uwfmil.cohort.listing import Entry, Listing, read_listing
from uwfmil.cohort.pixels import Rejected
from uwfmil.cohort.repeats import components, equal_pairs
from uwfmil.cohort.tables import TABLE_SUFFIXES
from uwfmil.core.ahead import map_ahead
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json, file_name, publishing
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress, say
from uwfmil.core.settings import Dataset, Images
from uwfmil.mil.ensemble import Ensemble, Prediction
from uwfmil.stats.bootstrap import Estimate, Resampler, Tested
from uwfmil.stats.metrics import Scored

RESAMPLES = 1000


@dataclass
class Predicted:
    columns: list[str]
    rows: list[Json] = field(default_factory=list)  # one for each image that was asked for, in order
    scores: dict[str, Estimate] = field(default_factory=dict)
    scored: int = 0

    def count(self, column: str) -> int:
        return sum(bool(row.get(column)) for row in self.rows)


def list_inputs(sources: Sequence[Path], spec: Dataset) -> Listing:
    """One table, one folder, or any number of files."""
    for source in sources:
        if not source.exists():
            raise InputError(f"There is no file or folder {source}; check the path.")
    if len(sources) == 1 and (sources[0].is_dir() or sources[0].suffix.lower() in TABLE_SUFFIXES):
        return read_listing(spec.model_copy(update={"source": str(sources[0])}), labelled=False)
    if any(source.is_dir() or source.suffix.lower() in TABLE_SUFFIXES for source in sources):
        raise InputError("Give one table, one folder, or image files, and not a mixture.")
    return Listing(Path.cwd(), Path.cwd(), [Entry(str(source), str(source.absolute()), 0) for source in sources])


def predict(ensemble: Ensemble, listing: Listing, spec: Dataset, images: Images, heatmaps: Path | None) -> Predicted:
    card = ensemble.card
    if heatmaps and ensemble.members[0].head.attention is None:
        raise InputError(
            f"This model pools by {card.method.head.pooling}, and has no attention to draw; leave --heatmaps out."
        )
    truth = _true_classes(listing, spec, card.classes)
    result = Predicted(["image", "predicted", *(f"p_{name}" for name in card.classes)])
    result.columns += ["label"] * bool(truth) + ["seen_in_training", "rejected"]
    result.rows = [{"image": entry.name} for entry in listing.entries]
    waiting: deque[int] = deque()
    done: dict[int, Prediction] = {}
    with progress("Predicting", len(result.rows)) as show:
        for prediction in ensemble.predict(_canvases(ensemble, listing, images, result.rows, waiting)):
            done[index := waiting.popleft()] = prediction
            result.rows[index] |= dict(
                zip(
                    result.columns[1:],
                    (card.classes[prediction.predicted], *prediction.probabilities.tolist()),
                    strict=False,
                )
            )
            if heatmaps:
                _draw(listing, listing.entries[index], prediction, images, card.method.tiles.size, heatmaps)
            show(index + 1, "")
    for index, label in truth.items():
        result.rows[index]["label"] = card.classes[label]
    if scorable := [index for index in done if index in truth]:
        result.scores, result.scored = _score(card.task, listing, scorable, truth, done), len(scorable)
    return result


def _canvases(
    ensemble: Ensemble, listing: Listing, images: Images, rows: list[Json], waiting: deque[int]
) -> Iterator[Array]:
    """The usable images' pixels. Their numbers join `waiting`, and the others' rows get a reason."""

    def load(entry: Entry) -> tuple[Canvas, str] | str:
        try:
            return (
                (load_canvas(Path(listing.path(entry)), images), hash_file(listing.path(entry)))
                if entry.file
                else NO_FILE
            )
        except Rejected as reason:
            return str(reason)

    for index, loaded in enumerate(map_ahead(load, listing.entries, min(cores(), 8))):
        if isinstance(loaded, str):
            rows[index]["rejected"] = loaded
        else:
            rows[index]["seen_in_training"] = "yes" * ensemble.trained_on({**loaded[0].facts, "sha256": loaded[1]})
            waiting.append(index)
            yield loaded[0].pixels


def _true_classes(listing: Listing, spec: Dataset, classes: list[str]) -> dict[int, int]:
    """From a label column, or from folders if every one of them is named for a class."""
    entries = listing.entries
    if from_folders := not entries[0].row:
        entries = [entry._replace(label=entry.name.partition("/")[0]) for entry in entries]
    given = {
        i: entries[i]._replace(label=label)
        for i, label in enumerate(labels.mapped([e.label for e in entries], spec))
        if label
    }
    known = {labels.identity(name) for name in classes}
    found = {entry.label for entry in given.values()}
    if from_folders and (others := sorted(label for label in found if labels.identity(label) not in known)):
        if len(others) < len(found):
            say(f"Nothing is scored, because {listed(others, 3)} is not a class's folder; see --map and --drop.")
        return {}
    return dict(zip(given, class_numbers(listing, list(given.values()), classes), strict=True))


def _score(
    task: str, listing: Listing, rows: list[int], truth: dict[int, int], done: dict[int, Prediction]
) -> dict[str, Estimate]:
    groups = components(len(rows), equal_pairs([listing.entries[row].patient.casefold() for row in rows]))
    columns = (
        [truth[row] for row in rows],
        [done[row].predicted for row in rows],
        [done[row].probabilities for row in rows],
    )
    tested = Tested(np.arange(len(rows)), Scored(*map(np.array, columns)))
    resampler = Resampler(np.array(groups), tested.rows, RESAMPLES)
    return {metric: resampler.interval(values) for metric, values in resampler.scores(task, tested).items()}


def _draw(listing: Listing, entry: Entry, prediction: Prediction, images: Images, tile: int, folder: Path) -> None:
    """The min-max view beside the fixed one."""
    from uwfmil.report.heatmaps import backdrop, overlay

    assert prediction.attention is not None
    grey, layout = backdrop(listing.path(entry), images, 768), prediction.layout
    views = [
        overlay(grey, prediction.attention, layout.coords, tile, layout.canvas, view) for view in ("min-max", "fixed")
    ]
    make_picture_folder(folder)
    with publishing(folder / f"{file_name(without_suffix(entry.name))}-{key_of(entry.name)[:6]}.png") as draft:
        Image.fromarray(np.hstack(views)).save(draft, "PNG")
