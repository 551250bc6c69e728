"""The sections that the report has for each data set, in order."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from uwfmil.report.results.collected import TargetResults
from uwfmil.report.sections.choices import choices_section
from uwfmil.report.sections.clinical import clinical_section
from uwfmil.report.sections.covariates import covariates_section
from uwfmil.report.sections.diagnostics import attention_section, errors_section
from uwfmil.report.sections.graders import graders_section
from uwfmil.report.sections.items import Item
from uwfmil.report.sections.label_efficiency import fewer_labels_section
from uwfmil.report.sections.maps import WHAT_MAPS_ARE, evidence_section, gallery_section
from uwfmil.report.sections.mistakes import SECOND_READING, mistakes_section
from uwfmil.report.sections.participants import participant_tables
from uwfmil.report.sections.scores import scores_section
from uwfmil.report.sections.shortcuts import shortcuts_section
from uwfmil.report.sections.survival import survival_section
from uwfmil.report.settings import Report


class Section(NamedTuple):
    """A heading of the report, and the function that makes what goes under it. One with no items is left out."""

    title: str
    items: Callable[[TargetResults, Report], Iterable[Item]]
    lead: str = ""  # a paragraph under the heading
    needs_runs: bool = True


NOT_LESIONS = "A heatmap shows what the head makes of its tiles. It is not a validated map of lesions."
SECTIONS = [
    Section("Do the images add to what is known?", covariates_section),
    Section("Scores", scores_section, needs_runs=False),
    Section("Time to the event", survival_section),
    Section("Clinical figures", clinical_section),
    Section("Beside a grader", graders_section),
    Section("Fewer labels", fewer_labels_section),
    Section("What was chosen", choices_section),
    Section("Errors and training", errors_section),
    Section("Mistakes", mistakes_section, SECOND_READING),
    Section("Gallery of mistakes", gallery_section),
    Section("Evidence", evidence_section, WHAT_MAPS_ARE),
    Section("Attention", attention_section, f"{NOT_LESIONS} The raw weights are in attention/."),
    Section("Shortcut audit", shortcuts_section),
    Section("Data", lambda data, _: participant_tables(data), needs_runs=False),
]
