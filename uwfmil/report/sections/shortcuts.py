"""The shortcut audit: could a score come from something other than the retina? A flag is a reason to look."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.messages import interval_text, progress, score_text
from uwfmil.imaging.colours import HISTOGRAM, colour_histogram
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.reasons import Rejected
from uwfmil.imaging.settings import Images
from uwfmil.report.results.attention import FRAME_TILE, on_the_frame
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.sections.items import Flag, Item
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import UNDEFINED, Estimate, Tested, pooled
from uwfmil.stats.metrics import Scored
from uwfmil.stats.survival.likelihood import martingale_residuals
from uwfmil.targets.multiclass import Multiclass

# A flag needs the whole interval past these, since a report makes many such checks.
GEOMETRY_AUROC = 0.55
COLOUR_AUROC = 0.70  # higher, since disease does change an image's colours a little
EXCESS_ATTENTION = 0.10

MAX_HISTOGRAMS = 2000
NO_RETINA = "A head can score that well without looking at the retina."
NO_LESION = "The classes may differ in device or exposure, which shows in grey too."
FRAME_CAPTION = f"A non-retinal tile is at least {FRAME_TILE:.0%} black. Eyelids, lashes and the rim are not counted."


def shortcuts_section(data: TargetResults, _: Report) -> Iterator[Item]:
    yield from _size_and_colour(data)
    yield from _attention_on_the_frame(data)
    yield _evidence_on_the_frame(data)


def _size_and_colour(data: TargetResults) -> Iterator[Item]:
    checks = [
        ("Image size and black area", geometry_score(data), GEOMETRY_AUROC, NO_RETINA),
        ("Colour histograms", colour_score(data), COLOUR_AUROC, NO_LESION),
    ]
    metric = "C-index" if data.cohort.target.needs_time else "AUROC"
    rows = []
    for name, score, limit, meaning in checks:
        if score.low > limit:
            yield Flag(f"{name} alone predict the label ({metric} {score.value:.2f}). {meaning}")
        rows.append([name, score_text(score.value), interval_text(score.low, score.high), _verdict(score, limit)])
    header = ["Predictor", metric, "95% interval", "Flagged"]
    caption = (
        "Random forests on the same splits, with the test folds pooled: on each image's width, height and share of "
        f"black, and on its red, green and blue histograms (of up to {MAX_HISTOGRAMS:,} images, which must still be "
        "readable). Chance is 0.5."
    )
    if data.cohort.unit != "image":
        caption += f" Each {data.cohort.unit} has the mean of its images, and their number counts with their size."
    yield TextTable("shortcut-geometry", "From size or colour alone", header, rows, caption)


def _verdict(estimate: Estimate, limit: float) -> str:
    if np.isnan(estimate.low):
        return "not checked"
    return "yes" if estimate.low > limit else "no"


def _attention_on_the_frame(data: TargetResults) -> Iterator[Item]:
    rows = []
    for arm in data.arms:
        if arm.shows != "attention":
            continue
        share, excess = on_the_frame(data, arm)
        given = share + excess.value
        if excess.low > EXCESS_ATTENTION:
            yield Flag(
                f"{arm.label} gives {given:.0%} of its attention to non-retinal tiles, "
                f"which are {share:.0%} of the bag."
            )
        interval = interval_text(excess.low, excess.high)
        rows.append([arm.label, f"{given:.3f}", f"{share:.3f}", interval, _verdict(excess, EXCESS_ATTENTION)])
    header = ["Encoder", "Share of attention", "Share of the bag", "95% interval of the excess", "Flagged"]
    yield TextTable("shortcut-attention", "Attention outside the retina", header, rows, FRAME_CAPTION)


def _evidence_on_the_frame(data: TargetResults) -> TextTable:
    """What the heatmaps leave out."""
    rows = []
    for arm in data.arms:
        if arm.shows == "evidence":
            share, excess = on_the_frame(data, arm)
            interval = interval_text(excess.low, excess.high)
            rows.append([arm.label, f"{share + excess.value:.3f}", f"{share:.3f}", interval])
    header = ["Encoder", "Share of absolute evidence", "Share of the bag", "95% interval of the excess"]
    caption = (
        f"{FRAME_CAPTION} An excess is not flagged: a black tile is far from the average tile, and so can move "
        "every image's score alike. The forest on size and black area tests whether the frame tells the classes apart."
    )
    return TextTable("shortcut-evidence", "Evidence outside the retina", header, rows, caption)


def geometry_score(data: TargetResults) -> Estimate:
    """An example is described by the mean of its images, and by their number: a bag's size is seen by a head too."""
    features = np.ones((len(data.images), 5))  # an example with no usable image is in no fold
    for row in data.audit.usable:
        facts = [image.facts for image in data.images[row]]
        measures = [[each["width"], each["height"], each["black"], each["width"] / each["height"]] for each in facts]
        features[row] = [*np.mean(measures, axis=0), len(facts)]
    if data.cohort.unit == "image":
        features = features[:, :-1]
    return _forest_score(data, features, data.audit.usable)


def colour_score(data: TargetResults) -> Estimate:
    """From the files themselves, since the cache may hold only grey. An example has the mean of its images."""
    # The order of their hashes makes a sample that is random, and the same every time.
    shuffled = sorted(data.audit.usable, key=lambda row: data.images[row][0].facts["sha256"])
    image_totals = np.cumsum([len(data.images[row]) for row in shuffled])
    rows = shuffled[: max(1, int((image_totals <= MAX_HISTOGRAMS).sum()))]
    settings = data.arms[0].method.images

    def read(row: int) -> Array:
        return np.mean([_histogram(file.path, facts["sha256"], settings) for file, facts in data.images[row]], axis=0)

    histograms = np.full((len(data.images), HISTOGRAM), np.nan)
    with progress("Reading colours", len(rows)) as show:
        for index, histogram in enumerate(map_ahead(read, rows, cores())):
            histograms[rows[index]] = histogram
            show(index + 1, "")
    if np.isnan(histograms[rows]).any():
        return UNDEFINED
    return _forest_score(data, histograms, rows)


@lru_cache(maxsize=MAX_HISTOGRAMS)  # a data set's targets share its images
def _histogram(path: str, sha256: str, images: Images) -> Array:
    """NaN where the file is gone, or is no longer the one that was tested."""
    with suppress(OSError, Rejected):
        if content_hash(Path(path)) == sha256:
            return colour_histogram(Path(path), images)
    return np.full(HISTOGRAM, np.nan)


def _forest_score(data: TargetResults, features: Array, rows: list[int]) -> Estimate:
    """The AUROC or C of random forests on `features`, which is [examples, features], using only those in `rows`."""
    if data.cohort.target.needs_time:
        predict, scorer, metric = _forest_risks, data.cohort.target.scores, "c_index"
    else:
        predict, scorer, metric = _forest_classes, Multiclass(data.groups[0]).scores, "auroc"
    usable = set(rows)
    folds = []
    for fold in data.audit.folds:
        train = [row for row in fold["train"] + fold["val"] if row in usable]
        test = [row for row in fold["test"] if row in usable]
        if train and test:
            folds.append(Tested(np.array(test), predict(data, features, train, test)))
    if not folds:
        return UNDEFINED
    return data.resampler.interval(data.resampler.scores(scorer, pooled(folds))[metric])


def _forest_settings(train: list[int]) -> dict[str, int]:
    return {"n_estimators": 50, "min_samples_leaf": max(3, len(train) // 100), "random_state": 0}


def _forest_classes(data: TargetResults, features: Array, train: list[int], test: list[int]) -> Scored:
    from sklearn.ensemble import RandomForestClassifier

    names, class_of = data.groups
    forest = RandomForestClassifier(**_forest_settings(train)).fit(features[train], class_of[train])
    probabilities = np.zeros((len(test), len(names)))
    probabilities[:, forest.classes_] = forest.predict_proba(features[test])
    return Scored(class_of[test], probabilities.argmax(axis=1), probabilities)


def _forest_risks(data: TargetResults, features: Array, train: list[int], test: list[int]) -> Scored:
    """Not from the events alone: an older device has more of those, only because it has been followed for longer."""
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(max_features="sqrt", **_forest_settings(train))
    forest.fit(features[train], martingale_residuals(data.labels(train)))
    return Scored(data.labels(test), forest.predict(features[test]), np.zeros((len(test), 0)))
