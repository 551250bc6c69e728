"""The section on the score against the share of labels, which is how foundation models are judged."""

from collections.abc import Iterator
from functools import partial

from uwfmil.core.files import Json
from uwfmil.core.messages import mean_text, metric_title, share_text
from uwfmil.report.drawing import plots
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.summary import summarise
from uwfmil.report.sections.items import Illustration, Item, featured
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable


def fewer_labels_section(data: TargetResults, _: Report) -> Iterator[Item]:
    if len(data.fractions) < 2:
        return
    arms, more = featured(data.contenders)
    curves = {arm.label: _curve(data, arm) for arm in arms}
    caption = f"Nested subsets of the patients, and the same test images. The bands are 95% intervals.{more}"
    draw = partial(plots.label_fractions, data, curves)
    yield Illustration("label-fractions", "Learning curves by labels", caption, draw)
    yield _table(data)


def _curve(data: TargetResults, arm: ArmResults) -> list[Json]:
    """The summary of that encoder and variant at each share of the labels, smallest first."""
    alike = [other for other in data.every_arm if (other.encoder, other.variant) == (arm.encoder, arm.variant)]
    alike.sort(key=lambda other: other.fraction)
    return [summarise(data, other, data.primary) for other in alike]


def _table(data: TargetResults) -> TextTable:
    rows = []
    for arm in data.contenders:
        cells = [mean_text(point["mean"], point["std"], point["n"], point["planned"]) for point in _curve(data, arm)]
        rows.append([arm.label, *cells])

    first_seed = data.finished[0].runs[0].seed
    sizes = []
    for fraction in data.fractions:
        training, validation = data.fitted_rows(first_seed, 0, fraction)
        sizes.append(f"{len(training) + len(validation):,}")
    rows.append([f"Labelled {data.cohort.unit}s in the first run", *sizes])

    header = ["Encoder", *map(share_text, data.fractions)]
    caption = f"{metric_title(data.primary)} on the same test images."
    return TextTable("label-fractions", "With fewer labels", header, rows, caption)
