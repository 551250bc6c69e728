"""The sections of an external validation. None names a file or a patient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted
from uwfmil.report.drawing.site import PICTURES_IN_A_ROW, Mistake, calibration_figure, mistakes_figure
from uwfmil.report.drawing.style import short
from uwfmil.report.results.site import Site
from uwfmil.report.sections.clinical import clinical_section
from uwfmil.report.sections.diagnostics import errors_section
from uwfmil.report.sections.items import Illustration, Item
from uwfmil.report.sections.participants import UNKNOWN
from uwfmil.report.sections.survival import survival_section
from uwfmil.report.tables.site_tables import questions_table, referrals_table, scores_table
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS
from uwfmil.targets.base import Label

MAX_KINDS = 6  # of mistake
SMALL_GROUPS = f"Values shared by fewer than {MIN_GROUPS} patients are left out."
# For the items of a sweep's report that are shown here too. Their own captions speak of runs and seeds.
CAPTIONS = {
    "two-by-two": "At the model's own thresholds.",
    "roc": "The dot is where the model's own threshold puts it at this site.",
    "decision-curve": "True positives a case, less false positives weighted by the threshold's odds.",
    "clinical-subgroups": f"{SMALL_GROUPS} The table of scores beside the predictions has the other levels.",
    "subgroups": SMALL_GROUPS,
    "confusion": "Shares of each true class, for the predicted column. A class that the site lacks has an empty row.",
    "kaplan-meier": "By the thirds of the model's own cohort, with 95% intervals. The dotted line is the horizon.",
    "thirds": "The observed share is Kaplan and Meier's, and the expected one the mean prediction.",
    "horizon": "Allowing for censoring. The times must be in the unit that the model was trained with.",
    "horizon-calibration": "In quantiles of the predicted probability, with 95% intervals.",
    "scatter": "The dotted line is a perfect prediction.",
}


def _flow_section(site: Site) -> Iterator[Item]:
    """Each example is left out for the first reason that applies to it."""
    everyone = range(len(site.examples))
    scored = set(site.scored_rows)
    left_out = []
    for row in everyone:
        if row not in site.graded:
            left_out.append((f"Not graded, {site.rejected[row].summary}", row))
        elif site.graded[row].is_seen and row not in scored:
            left_out.append(("Not scored: the model was fitted to it", row))
        elif row not in scored:
            left_out.append(("Not scored: it has no label", row))
    steps: dict[str, Sequence[int]] = {"Listed": everyone, **grouped(sorted(left_out)), "Scored": site.scored_rows}

    def counts(rows: Sequence[int]) -> list[str]:
        patients = {site.examples[row].patient.casefold() for row in rows}
        return [f"{len(rows):,}", UNKNOWN if "" in patients else f"{len(patients):,}"]

    header = [f"{site.noun.capitalize()}s", "Their patients"]
    rows = [[step, *counts(members)] for step, members in steps.items()]
    yield TextTable("flow", "From input to result", ["Step", *header], rows, "A patient can count in several rows.")

    if site.scored_rows:
        tally = site.card.target.tally(site.results.cohort.labels())
        shares = [[name, f"{count:,} ({count / len(scored):.0%})"] for name, count in tally.items()]
        yield TextTable("classes", "The labels", ["Class", header[0]], shares)


def _comparison_section(site: Site) -> Iterator[Item]:
    yield referrals_table(site)


def _scores_section(site: Site) -> Iterator[Item]:
    yield questions_table(site)
    yield from _borrowed(site, "two-by-two", "roc")
    yield scores_table(site)


def _survival_section(site: Site) -> Iterator[Item]:
    for item in survival_section(site.results, site.report):
        if isinstance(item, TextTable | Illustration):
            yield _with_own_caption(item)


def _calibration_section(site: Site) -> Iterator[Item]:
    yield from _borrowed(site, "calibration")
    if site.answers:
        caption = (
            "On the dotted line, a probability is right. Each dot is a bin of equal size, with its 95% interval. "
            "The ticks are the positive cases, above, and the negative ones, below."
        )
        draw = partial(calibration_figure, site.answers, site.patients(site.scored_rows))
        yield Illustration("calibration", "Observed against predicted", caption, draw)
    yield from _borrowed(site, "decision-curve")


def _subgroups_section(site: Site) -> Iterator[Item]:
    yield from _borrowed(site, "clinical-subgroups", "subgroups")


def _mistakes_section(site: Site) -> Iterator[Item]:
    yield from _borrowed(site, "confusion", "scatter", "bland-altman")
    mistakes = _worst_mistakes(site) if site.report.images else {}
    if mistakes:
        caption = (
            "The surest mistakes of each kind: they show what the model gets wrong here, or a wrong label. "
            "A row is that of the table of predictions, whose header is row 1. "
            "An image that is marked as having text burned into it is never shown."
        )
        yield Illustration("mistakes", "The worst mistakes", caption, partial(mistakes_figure, mistakes, site.images))


def _borrowed(site: Site, *names: str) -> Iterator[Item]:
    """Items of a sweep's report, for the site as a sweep of one run."""
    items = [*clinical_section(site.results, site.report), *errors_section(site.results, site.report)]
    by_name = {item.name: item for item in items if isinstance(item, TextTable | Illustration)}
    for name in filter(by_name.__contains__, names):
        yield _with_own_caption(by_name[name])


def _with_own_caption(item: TextTable | Illustration) -> Item:
    caption = CAPTIONS.get(item.name, item.caption)
    if isinstance(item, TextTable):
        return replace(item, caption=caption)
    return item._replace(caption=caption)


def _worst_mistakes(site: Site) -> dict[str, list[Mistake]]:
    worst: dict[str, list[Mistake]] = {}
    for kind, indices in _mistakes_by_kind(site).items():
        rows = [site.scored_rows[index] for index in indices]
        shown = [row for row in rows if site.graded[row].is_shareable][:PICTURES_IN_A_ROW]
        if shown and len(worst) < MAX_KINDS:
            worst[f"{kind} ({len(rows):,})"] = [_mistake(site, row) for row in shown]
    return worst


def _mistakes_by_kind(site: Site) -> dict[str, Array]:
    """Indices among the scored examples, the surest mistake first. A screen's are those at its own threshold."""
    target = site.card.target
    if not target.screens(site.clinical.referable):
        order = np.argsort(-target.doubts(site.scored), kind="stable")
        return {kind: order[is_of_kind[order]] for kind, is_of_kind in target.kinds_of_mistake(site.scored).items()}
    kinds = {}
    for question, answers in site.answers.items():
        order = np.argsort(-np.abs(answers.score - answers.positive), kind="stable")
        cells = answers.cells()
        kinds[f"{question} missed"] = order[cells["fn"][order]]
        kinds[f"{question} called falsely"] = order[cells["fp"][order]]
    return kinds


def _mistake(site: Site, row: int) -> Mistake:
    def text(label: Label) -> str:
        cell = site.card.target.cell(label)
        return short(cell) if isinstance(cell, str) else f"{cell:.3g}"

    graded = site.graded[row]
    title = f"row {row + 2}"
    if len(graded.images) > 1:
        title += f", the first of {counted(len(graded.images), 'image')}"
    caption = f"{title}\nlabel {text(site.examples[row].label)}\npredicted {text(graded.predicted)}"
    return Mistake(graded.images[0].path, caption)


SiteSection = Callable[[Site], Iterable[Item]]
ALWAYS: dict[str, SiteSection] = {"The flow of images": _flow_section, "Referrals": _comparison_section}
WITH_LABELS: dict[str, SiteSection] = {
    "Scores beside the card's": _scores_section,
    "Time to the event": _survival_section,
    "Calibration": _calibration_section,
    "Subgroups": _subgroups_section,
    "Confusion and the worst mistakes": _mistakes_section,
}


def model_table(site: Site, hashes: Sequence[str]) -> TextTable:
    """`hashes` are those of the model's files."""
    card = site.card
    aim = site.promise.aim
    rows = [
        ["Encoder", card.encoder.name],
        ["Target", ", ".join([card.task, *card.classes])],
        ["Thresholds", f"set for a {aim[0]} of {aim[1]:g}" if aim else "the default ones"],
        ["Recalibrated from", card.recalibrated_from],
        *(["SHA-256", sha256] for sha256 in hashes),
    ]
    return TextTable("model", "The model", ["Item", "Value"], [row for row in rows if row[1]], labels=2)
