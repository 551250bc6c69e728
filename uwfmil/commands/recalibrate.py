"""`uwfmil recalibrate`: a copy of a model whose calibration, cut points and thresholds fit another site."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.example import Example
from uwfmil.core.errors import InputError
from uwfmil.core.keys import hash_file
from uwfmil.core.messages import counted
from uwfmil.core.ownership import OwnFiles
from uwfmil.core.version import __version__
from uwfmil.imaging.repeats import components, equal_pairs
from uwfmil.mil.saved.fold_ensemble import RuleSettings, card_fields, cross_fit
from uwfmil.mil.saved.local_rule import refit_rule, require_enough
from uwfmil.mil.saved.model_file import ModelCard, read_card, save_recalibrated
from uwfmil.report.card import CardEvidence
from uwfmil.report.local_card import describe_recalibrated
from uwfmil.report.results.promises import promise_of
from uwfmil.report.results.site import Site
from uwfmil.report.settings import Clinical
from uwfmil.stats.bootstrap import Tested
from uwfmil.workflows.predict.inputs import Truth


class RecalibratedFile:
    """The file to write. Making one checks that it may be written."""

    def __init__(self, model: Path, out: Path) -> None:
        if model.is_dir():
            raise InputError(
                f"{model} is a folder, and each of a sweep's models has thresholds of its own; give one file, "
                "such as `uwfmil train` writes."
            )
        if not model.is_file():
            raise InputError(f"There is no file {model}; give one that `uwfmil train` wrote.")
        if out.is_dir() or out.suffix != ".safetensors":
            raise InputError(f"{out} is not a model file's name; give --out one like local.safetensors.")
        if out.exists() and out.samefile(model):
            raise InputError(f"{out} is the model itself, which is never changed; give --out another name.")
        self.model = model
        self.out = out
        self.source_hash = hash_file(model)
        self.own = OwnFiles(out.parent)
        self.own.require_replaceable([out.name])
        if os.path.lexists(out) and not self._is_earlier_recalibration():
            raise InputError(f"{out} is there already, and is no recalibration of this model; give --out another name.")

    def _is_earlier_recalibration(self) -> bool:
        try:
            return read_card(self.out).recalibrated_from == self.source_hash
        except InputError:
            return False

    def write(self, card: ModelCard, sample: Site) -> None:
        seen = [facts for row in sample.scored_rows for facts in sample.graded[row].facts]
        with self.own.writing() as drafts:
            save_recalibrated(drafts / self.out.name, card, self.model, seen)


def rule_settings(card: ModelCard, clinical: Clinical) -> RuleSettings:
    """For the user's sensitivity or specificity, or else for the card's own."""
    target = card.target
    if not target.can_be_refitted:
        raise InputError(
            f"A {card.task} model cannot be recalibrated: a few examples hold too little to fit its rule again. "
            "Judge it with `uwfmil predict`, or train it on this site's cohort."
        )
    aim = clinical.aim
    if aim is None and card.promise:
        aim = card.promise.aim
    if aim and not target.screens(clinical.referable):
        remedy = "leave it out"
        if any(map(target.is_referable, target.classes)):
            remedy = "name a grade with --referable"
        raise InputError(
            f"A target {aim[0]} needs a yes-or-no question, and this {card.task} model has none; {remedy}."
        )
    return RuleSettings(target, card.loss, clinical.referable, aim)


def examples_to_predict(
    listing: Listing, truth: Truth, examples: Sequence[Example], settings: RuleSettings
) -> list[Example]:
    """The labelled ones, and their patients' others, which a model may read too. Refuses a sample that cannot serve."""
    labelled = [example for example in examples if example.label is not None]
    if not labelled:
        reason = truth.note.removeprefix("Warning: ") or "name their column with --label-column."
        raise InputError(f"{listing.source} gives no labels to recalibrate on: {reason}")
    missing = [listing.entries[index] for index in truth.labels if not listing.entries[index].file]
    if missing:
        raise InputError(
            f"{listing.where(missing[0])}: there is no image {missing[0].name} under {listing.root} "
            f"({len(missing):,} of {len(truth.labels):,} labelled rows have no file); "
            "mend the rows or give --image-root."
        )
    names = [example.patient.casefold() for example in labelled]
    patients = np.array(components(len(names), equal_pairs(names)))
    require_enough(settings, np.array([example.label for example in labelled]), patients)

    known = set(names) - {""}
    return [example for example in examples if example.label is not None or example.patient.casefold() in known]


def local_sample(site: Site) -> Site:
    """The site with only what a rule may be fitted to: labelled examples that are new to the model, each once."""
    first_rows: dict[str, int] = {}
    for row in site.labelled(site.new_rows):
        first = site.examples[first_rows.setdefault(site.pictures(row), row)]
        if first.label != site.examples[row].label:
            rows = f"{first.name} and {site.examples[row].name}"
            raise InputError(f"{rows} are the same picture, with different labels; mend or remove one.")
    if not first_rows and site.is_scored_on_seen:
        remedy = "give images that are new to it"
        if site.card.recalibrated_from:
            remedy += ", or start from the model that it was made from"
        raise InputError(f"The model was already fitted to every one of these labelled images; {remedy}.")
    if not first_rows:
        raise InputError("None of the labelled images could be read; `uwfmil predict` gives each one's reason.")
    return replace(site, graded={row: site.graded[row] for row in first_rows.values()})


def left_out_text(site: Site, sample: Site) -> str:
    """Why some labelled examples are not in the sample. Empty if all are."""
    labelled = site.labelled(range(len(site.examples)))
    graded = [row for row in labelled if row in site.graded]
    new = site.labelled(site.new_rows)
    counts = {
        "that could not be read": len(labelled) - len(graded),
        "that the model was already fitted to": len(graded) - len(new),
        "that another row has too": len(new) - len(sample.scored_rows),
    }
    reasons = [f"{counted(count, site.noun)} {reason}" for reason, count in counts.items() if count]
    return f"Left out: {'; '.join(reasons)}." if reasons else ""


def recalibrated_card(sample: Site, settings: RuleSettings, source_hash: str) -> ModelCard:
    """Its figures are cross-validated: each patient is judged by a rule that was refitted without them."""
    card = sample.card
    rows = sample.scored_rows
    outputs = np.array([sample.graded[row].outputs for row in rows])
    labels = sample.scored.truth
    patients = sample.patients(rows)
    require_enough(settings, labels, patients)

    refit = partial(refit_rule, card.target.stored_rule(card.decision))
    rule = refit(settings, outputs, labels, patients)
    held_out = cross_fit(settings, outputs, labels, patients, refit)

    tested = Tested(np.arange(len(rows)), held_out.scored)
    promise = promise_of(sample.results, tested, held_out.answers, settings.aim)
    evidence = CardEvidence(tested, held_out.answers, rule.points)
    changes = {
        "promise": promise,
        "description": describe_recalibrated(sample, settings, evidence, promise, source_hash),
        "recalibrated_from": source_hash,
        "uwfmil": __version__,
    }
    return card.model_copy(update=changes | card_fields(settings, rule))
