"""Could a score come from something other than the retina? Flags are prompts to look, not verdicts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.messages import interval_text, progress, score_text
from uwfmil.imaging.colours import HISTOGRAM, colour_histogram
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.reasons import Rejected
from uwfmil.imaging.settings import Images
from uwfmil.report.results.attention import attended
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import UNDEFINED, Estimate, Tested, mean_of_runs
from uwfmil.stats.metrics import Scored
from uwfmil.targets.multiclass import Multiclass

NON_RETINAL = 0.9  # a tile at least this black
# A flag needs the whole interval past these, since a report makes many such checks.
GEOMETRY_AUROC = 0.55
COLOUR_AUROC = 0.70  # higher, since disease does change an image's colours a little
EXCESS_ATTENTION = 0.10
MOST_COLOURED = 2000
NO_RETINA = "A head can score that well without looking at the retina."
NO_LESION = "The classes may differ in device or exposure, which shows in grey too."


class Flag(NamedTuple):
    text: str


def audit_shortcuts(data: TargetResults) -> Iterator[TextTable | Flag]:
    rows = []
    for name, (value, low, high, _), limit, warning in (
        ("Image size and black area", geometry_score(data), GEOMETRY_AUROC, NO_RETINA),
        ("Colour histograms", colour_score(data), COLOUR_AUROC, NO_LESION),
    ):
        if flagged := low > limit:
            yield Flag(f"{name} alone predict the label (AUROC {value:.2f}). {warning}")
        verdict = "not checked" if np.isnan(low) else "yes" if flagged else "no"
        rows.append([name, score_text(value), interval_text(low, high), verdict])
    header = ["Predictor", "AUROC", "95% interval", "Flagged"]
    caption = (
        "Random forests on the same splits: on each image's width, height and share of black, and on its red, green "
        f"and blue histograms (of up to {MOST_COLOURED:,} images, which must still be readable). Chance is 0.5."
    )
    yield TextTable("shortcut-geometry", "From size or colour alone", header, rows, caption)
    yield from _attention_audit(data)


def _attention_audit(data: TargetResults) -> Iterator[TextTable | Flag]:
    rows = []
    for arm in (arm for arm in data.arms if arm.has_attention):
        share, (excess, low, high, _) = non_retinal_attention(data, arm)
        if flagged := low > EXCESS_ATTENTION:
            given = f"{share + excess:.0%} of its attention"
            yield Flag(f"{arm.label} gives {given} to non-retinal tiles, which are {share:.0%} of the bag.")
        shares = f"{share + excess:.3f}", f"{share:.3f}"
        rows.append([arm.label, *shares, interval_text(low, high), "yes" if flagged else "no"])
    header = ["Encoder", "Share of attention", "Share of the bag", "95% interval of the excess", "Flagged"]
    caption = f"A non-retinal tile is at least {NON_RETINAL:.0%} black. Eyelids, lashes and the rim are not counted."
    yield TextTable("shortcut-attention", "Attention outside the retina", header, rows, caption)


def geometry_score(data: TargetResults) -> Estimate:
    facts = np.array([[fact.get(name, 1) for name in ("width", "height", "black")] for fact in data.facts])
    return _forest_score(data, np.column_stack([facts, facts[:, 0] / facts[:, 1]]), data.audit.usable)


def colour_score(data: TargetResults) -> Estimate:
    """From the files themselves, since the cache holds grey."""
    rows = sorted(data.audit.usable, key=lambda row: data.facts[row]["sha256"])[:MOST_COLOURED]
    how, histograms = data.arms[0].method.images, np.full((len(data.facts), HISTOGRAM), np.nan)
    files = [(data.cohort.examples[row].image.path, data.facts[row]["sha256"]) for row in rows]
    with progress("Reading colours", len(rows)) as show:
        for done, histogram in enumerate(map_ahead(lambda file: _histogram(*file, how), files, cores())):
            histograms[rows[done]] = histogram
            show(done + 1, "")
    if np.isnan(histograms[rows]).any():
        return UNDEFINED
    return _forest_score(data, histograms, rows)


@lru_cache(maxsize=MOST_COLOURED)  # a data set's targets share its images
def _histogram(path: str, sha256: str, how: Images) -> Array:
    with suppress(OSError, Rejected):
        if content_hash(Path(path)) == sha256:
            return colour_histogram(Path(path), how)
    return np.full(HISTOGRAM, np.nan)


def _forest_score(data: TargetResults, x: Array, rows: list[int]) -> Estimate:
    from sklearn.ensemble import RandomForestClassifier

    (names, groups), scores = data.groups, []
    for fold in data.audit.folds:
        train, test = (np.compress(np.isin(own, rows), own) for own in (fold["train"] + fold["val"], fold["test"]))
        if len(train) and len(test):
            forest = RandomForestClassifier(50, min_samples_leaf=max(3, len(train) // 100), random_state=0)
            forest.fit(x[train], groups[train])
            probabilities = np.zeros((len(test), len(names)))
            probabilities[:, forest.classes_] = forest.predict_proba(x[test])
            tested = Tested(test, Scored(groups[test], probabilities.argmax(axis=1), probabilities))
            scores.append(data.resampler.scores(Multiclass(names).scores, tested)["auroc"])
    return data.resampler.of_runs(scores)


def non_retinal_attention(data: TargetResults, arm: ArmResults) -> tuple[float, Estimate]:
    """Such tiles' share of the bag, and how much more than that share of the attention they get."""
    shares, excesses = [], []
    for run in arm.runs:
        bags = attended(run)
        share = np.array([(bag.black >= NON_RETINAL).mean() for bag in bags])
        given = np.array([bag.weights[bag.black >= NON_RETINAL].sum() for bag in bags])
        shares.append(share.mean())
        excesses.append(data.resampler.means(run.tested.rows, given - share))
    return float(np.mean(shares)), data.resampler.interval(mean_of_runs(excesses))
