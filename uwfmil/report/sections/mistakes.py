"""The section on mistakes: how many there are of each kind, and how many no model escapes. It names no image."""

from collections.abc import Iterator

from uwfmil.core.messages import share_text
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.mistakes import WRONG_SHARE, mistakes_by_kind, ranking, wrong_in_every_arm
from uwfmil.report.sections.items import Item
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable

SECOND_READING = (
    "errors.csv lists what was tested, the likeliest wrong label first. Its top is worth a second reading. "
    "To relabel only what a model got wrong would flatter that model, so have a random sample read again with it."
)
MAX_KINDS = 6  # more would not fit the page


def mistakes_section(data: TargetResults, _: Report) -> Iterator[Item]:
    if data.contenders:
        yield _counts_table(data)


def _counts_table(data: TargetResults) -> TextTable:
    arms = data.contenders
    kinds = list(mistakes_by_kind(data, arms[0]))
    if len(kinds) > MAX_KINDS:
        kinds = []
    rows = []
    for arm in arms:
        ranked = ranking(data, arm)
        by_kind = mistakes_by_kind(data, arm)
        wrong = f"{ranked.is_wrong.sum():,} ({ranked.is_wrong.mean():.0%})"
        rows.append([arm.label, f"{len(ranked.rows):,}", wrong, *(f"{len(by_kind[kind].rows):,}" for kind in kinds)])

    if data.cohort.target.has_classes:
        caption = "A prediction here is the one that most seeds gave, at the default thresholds."
    else:
        caption = f"The {share_text(WRONG_SHARE)} that are furthest off, as a mean over seeds, count as wrong."
    if len(arms) > 1:
        caption += f" Wrong in all {len(arms)} rows: {len(wrong_in_every_arm(data, arms)):,}."
    header = ["Encoder", "Tested", "Wrong", *(f"Of those: {kind}" for kind in kinds)]
    return TextTable("mistakes", "Mistakes of each kind", header, rows, caption)
