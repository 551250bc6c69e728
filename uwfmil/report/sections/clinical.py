"""The section of clinical figures: each question's accuracy, counts and curves, calibration, and subgroups."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import count_text, estimate_text, interval_text, metric_title, score_text
from uwfmil.report.drawing import plots
from uwfmil.report.drawing.roc import roc_figure
from uwfmil.report.results.clinical import ALL, answers_by_seed, clinical_rows, finest_level
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.graders import grader_rows, graders
from uwfmil.report.results.operating import aim_of, larger_levels_text
from uwfmil.report.results.subgroups import pooled_scores, tested_subgroups
from uwfmil.report.sections.items import Illustration, Item, featured
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS
from uwfmil.stats.clinical import COUNTS
from uwfmil.stats.screening import Answers

ACCURACY = {metric: metric_title(metric) for metric in ("sensitivity", "specificity", "ppv", "npv", "auroc")}
CELLS = {"tp": "True positives", "fp": "False positives", "fn": "False negatives", "tn": "True negatives"}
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
    arms, more = featured(data.contenders)
    has_questions = bool(arms and clinical_rows(data))
    if has_questions:
        caption = (
            f"By {finest_level(data)}, on each seed's test folds together, as a mean over seeds. The dot is the "
            f"operating point of the tables below. Each run has its own threshold, so it can lie off the curve.{more}"
        )
        if graders(data):
            caption += " A black mark is a grader, on what they read."
        yield Illustration("roc", "ROC curve of each question", caption, partial(_roc_figure, data, arms))
    yield from clinical_tables(data, data.contenders)
    yield subgroup_table(data)
    if has_questions:
        caption = (
            f"True positives for each {data.cohort.unit}, less false positives weighted by the threshold's odds.{more}"
        )
        yield Illustration("decision-curve", "Decision curve", caption, partial(plots.decision_curve, data, arms))


def _roc_figure(data: TargetResults, arms: Sequence[ArmResults]) -> Figure:
    models: dict[str, dict[str, list[Answers]]] = {}
    for arm in arms:
        for question, seeds in answers_by_seed(data, arm).items():
            models.setdefault(question, {})[arm.label] = seeds
    readers: dict[str, dict[str, list[Answers]]] = {}
    for grader in graders(data):
        for question, answers in grader.answers.items():
            readers.setdefault(question, {})[grader.label] = [answers]
    return roc_figure(models, readers)


def screening_headline(data: TargetResults, arm: ArmResults) -> list[str]:
    """A sentence on each question that the user screens for. The target's own AUROC need not be the question's."""
    if not aim_of(data) and not data.cohort.target.is_referable(data.clinical.referable or ""):
        return []
    lines = [line for line in _lines(data, [arm]) if line.group == ALL and line.level == finest_level(data)]
    sentences = []
    for line in lines[:MAX_NOTES]:
        cells = {metric: figure_text(row) for metric, row in line.by_metric.items()}
        sentences.append(
            f"For {line.question}, by {line.level}, {arm.label} has an AUROC of {cells['auroc']}, "
            f"a sensitivity of {cells['sensitivity']} and a specificity of {cells['specificity']}."
        )
    return sentences


def clinical_tables(data: TargetResults, arms: Sequence[ArmResults]) -> Iterator[TextTable]:
    lines = [*_lines(data, arms), *_grader_lines(data)]
    whole = [line for line in lines if line.group == ALL]
    yield _table("clinical", "Sensitivity and specificity", whole, ACCURACY, _accuracy_caption(data, whole))
    caption = "At the same thresholds. A count is a mean over seeds, so it need not be whole."
    yield _table("two-by-two", "The 2 × 2 counts", whole, CELLS, caption)

    level = finest_level(data)
    by_subgroup = [line for line in lines if line.level == level and line.group != ALL]
    caption = f"By {level}. clinical.csv has the other levels."
    yield _table("clinical-subgroups", "By subgroup", by_subgroup, ACCURACY, caption)

    by_example = [line for line in whole if line.level == level]
    caption = (
        f"By {level}. A slope under 1 means that the probabilities are too extreme, and an intercept under 0 that "
        "they are too high. The slope is undefined where the classes are wholly apart."
    )
    yield _table("calibration", "Calibration", by_example, CALIBRATION, caption)


def _lines(data: TargetResults, arms: Sequence[ArmResults]) -> list[ClinicalLine]:
    labels = {(arm.encoder, arm.variant, arm.fraction): arm.label for arm in arms}
    found: dict[tuple[str, str, str, str], dict[str, Json]] = {}
    for row in clinical_rows(data):
        label = labels.get((row["encoder"], row["variant"], row["label_fraction"]))
        if label:
            found.setdefault((label, row["question"], row["level"], row["group"]), {})[row["metric"]] = row
    return [ClinicalLine(*keys, by_metric) for keys, by_metric in found.items()]


def _grader_lines(data: TargetResults) -> list[ClinicalLine]:
    by_line = grouped(((row["encoder"], row["question"], row["level"], row["group"]), row) for row in grader_rows(data))
    return [ClinicalLine(*keys, {row["metric"]: row for row in rows}) for keys, rows in by_line.items()]


def _accuracy_caption(data: TargetResults, lines: list[ClinicalLine]) -> str:
    aim = aim_of(data)
    if aim:
        kind, share = aim
        sentences = [f"At thresholds set on validation for a {kind} of {share:g}, at each level."]
    else:
        sentences = ["At the default threshold, which each run fixed without its test images."]
    sentences += [
        "The AUROC is the question's own, on each seed's test folds together, and depends on no threshold.",
        larger_levels_text(data),
        f"The 95% intervals are over {data.unit}.",
        "Those of a figure of 0 or 1 are Clopper and Pearson's, which are wider.",
    ]
    notes = dict.fromkeys(f"Note: by {line.level}, {line.shared['note']}." for line in lines if line.shared["note"])
    sentences += list(notes)[:MAX_NOTES]
    if len(notes) > MAX_NOTES:
        sentences.append("clinical.csv has more such notes.")
    return " ".join(filter(None, sentences))


def _table(name: str, title: str, lines: list[ClinicalLine], metrics: dict[str, str], caption: str) -> TextTable:
    rows = []
    for line in lines:
        if not metrics.keys() & line.by_metric.keys():  # a grader gives no probabilities
            continue
        by = line.level if line.group == ALL else line.group
        positives = f"{line.shared['positives']:,} of {line.shared['cases']:,}"
        cells = [figure_text(line.by_metric[metric]) if metric in line.by_metric else "" for metric in metrics]
        rows.append([line.arm, line.question, by, positives, *cells])
    header = ["Encoder", "Positive", "By", "Positives", *metrics.values()]
    return TextTable(name, title, header, rows, caption, labels=3)


def figure_text(row: Json) -> str:
    """One of `clinical_figures`, as the cell of a table."""
    if row["metric"] in COUNTS:
        return count_text(row["value"])
    return estimate_text(row["value"], row["low"], row["high"])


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
    units = f"{data.cohort.unit}s"
    header = ["Encoder", "Column", "Value", units.title(), metric_title(data.primary), "95% interval", f"All {units}"]
    caption = (
        "On each seed's test folds together, as a mean over seeds. Compare a subgroup with the last column, which is "
        "pooled in the same way, and not with the headline, which is a mean over runs. "
        f"Values shared by fewer than {MIN_GROUPS} patients are left out."
    )
    return TextTable("subgroups", "Scores by subgroup", header, rows, caption, labels=3)
