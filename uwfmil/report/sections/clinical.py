"""The section of clinical figures: sensitivity and specificity, calibration, subgroups and the decision curve."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from uwfmil.core.files import Json
from uwfmil.core.messages import interval_text, metric_title, score_text
from uwfmil.report.drawing import plots
from uwfmil.report.results.clinical import ALL, clinical_rows
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.operating import aim_of
from uwfmil.report.results.subgroups import pooled_scores, tested_subgroups
from uwfmil.report.sections.items import Illustration, Item, featured
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS

ACCURACY = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
CALIBRATION = {"brier": "Brier score", "calibration_slope": "Slope", "calibration_intercept": "Intercept"}
MAX_NOTES = 3


class ClinicalLine(NamedTuple):
    """One line of a clinical table: the rows of clinical.csv that differ only in their metric."""

    arm: str
    question: str
    level: str
    group: str
    by_metric: dict[str, Json]

    @property
    def shared(self) -> Json:
        """Any of its rows. They have the same counts and note."""
        return next(iter(self.by_metric.values()))


def clinical_section(data: TargetResults, _: Report) -> Iterator[Item]:
    yield from clinical_tables(data, data.contenders)
    yield subgroup_table(data)
    arms, more = featured(data.contenders)
    if arms and clinical_rows(data):
        caption = f"True positives an image, less false positives weighted by the threshold's odds.{more}"
        yield Illustration("decision-curve", "Decision curve", caption, partial(plots.decision_curve, data, arms))


def clinical_tables(data: TargetResults, arms: Sequence[ArmResults]) -> Iterator[TextTable]:
    lines = _lines(data, arms)
    whole = [line for line in lines if line.group == ALL]
    yield _table("clinical", "Sensitivity and specificity", whole, ACCURACY, _accuracy_caption(data, whole))

    by_subgroup = [line for line in lines if line.level == "image" and line.group != ALL]
    caption = "By image. clinical.csv has the other levels."
    yield _table("clinical-subgroups", "By subgroup", by_subgroup, ACCURACY, caption)

    by_image = [line for line in whole if line.level == "image"]
    caption = (
        "By image. A slope under 1 means that the probabilities are too extreme, and an intercept under 0 that they "
        "are too high. The slope is undefined where the classes are wholly apart."
    )
    yield _table("calibration", "Calibration", by_image, CALIBRATION, caption)


def _lines(data: TargetResults, arms: Sequence[ArmResults]) -> list[ClinicalLine]:
    labels = {(arm.encoder, arm.variant, arm.fraction): arm.label for arm in arms}
    found: dict[tuple[str, str, str, str], dict[str, Json]] = {}
    for row in clinical_rows(data):
        label = labels.get((row["encoder"], row["variant"], row["label_fraction"]))
        if label:
            found.setdefault((label, row["question"], row["level"], row["group"]), {})[row["metric"]] = row
    return [ClinicalLine(*keys, by_metric) for keys, by_metric in found.items()]


def _accuracy_caption(data: TargetResults, lines: list[ClinicalLine]) -> str:
    aim = aim_of(data)
    if aim:
        kind, share = aim
        sentences = [f"At thresholds set on validation for a {kind} of {share:g}, at each level."]
    else:
        sentences = ["At the default threshold, which each run fixed without its test images."]
    sentences += [
        "An eye or a patient counts as its worst image.",
        f"The 95% intervals are over {data.unit}.",
        "Those of a figure of 0 or 1 are Clopper and Pearson's, which are wider.",
    ]
    notes = dict.fromkeys(f"Note: by {line.level}, {line.shared['note']}." for line in lines if line.shared["note"])
    sentences += list(notes)[:MAX_NOTES]
    if len(notes) > MAX_NOTES:
        sentences.append("clinical.csv has more such notes.")
    return " ".join(sentences)


def _table(name: str, title: str, lines: list[ClinicalLine], metrics: dict[str, str], caption: str) -> TextTable:
    rows = []
    for line in lines:
        by = line.level if line.group == ALL else line.group
        positives = f"{line.shared['positives']:,} of {line.shared['cases']:,}"
        rows.append([line.arm, line.question, by, positives, *(_cell(line.by_metric[metric]) for metric in metrics)])
    header = ["Encoder", "Positive", "By", "Positives", *metrics.values()]
    return TextTable(name, title, header, rows, caption, labels=3)


def _cell(row: Json) -> str:
    interval = interval_text(row["low"], row["high"])
    if not interval:
        return score_text(row["value"])
    return f"{score_text(row['value'])} ({interval})"


def subgroup_table(data: TargetResults) -> TextTable:
    """The primary metric in each subgroup."""
    rows = []
    subgroups = tested_subgroups(data)
    for arm in data.contenders if subgroups else []:
        whole = score_text(pooled_scores(data, arm)[data.primary].value)
        for column, value, members in subgroups:
            score, low, high, _ = pooled_scores(data, arm, members)[data.primary]
            size = f"{len(members):,}"
            rows.append([arm.label, column, value, size, score_text(score), interval_text(low, high), whole])
    header = ["Encoder", "Column", "Value", "Images", metric_title(data.primary), "95% interval", "All images"]
    caption = (
        "On each seed's test folds together, as a mean over seeds. Compare a subgroup with the last column, which is "
        "pooled in the same way, and not with the headline, which is a mean over runs. "
        f"Values shared by fewer than {MIN_GROUPS} patients are left out."
    )
    return TextTable("subgroups", "Scores by subgroup", header, rows, caption, labels=3)
