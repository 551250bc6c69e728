"""The report's tables for one data set."""

import numpy as np

from uwfmil.core.files import Json
from uwfmil.core.messages import interval_text, mean_text, metric_title
from uwfmil.method import departures
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.comparisons import compare, p_text
from uwfmil.report.results.selection import SELECTED
from uwfmil.report.sections.paper import reported
from uwfmil.report.tables.csv_files import summarise, summarise_baseline
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.metrics import merit


def _cell(data: TargetResults, row: Json) -> str:
    incomplete = any(len(arm.runs) < arm.planned for arm in data.arms)
    return mean_text(row["mean"], row["std"], row["n"], row["planned"], count=incomplete)


def _scores(data: TargetResults, arms: list[ArmResults], name: str, title: str) -> TextTable:
    found = [[summarise(data, arm, metric) for metric in data.metrics] for arm in arms]
    header = ["Encoder", *map(data.cohort.target.title, data.metrics)]
    rows = [[arm.label, *(_cell(data, cell) for cell in cells)] for arm, cells in zip(arms, found, strict=True)]
    means = np.nan_to_num([[merit(cell["metric"]) * cell["mean"] for cell in cells] for cells in found], nan=-np.inf)
    means[[arm.is_candidate for arm in arms]] = -np.inf
    best = np.argwhere((means == means.max(axis=0)) & np.isfinite(means) & (len(arms) > 1))
    bold = {(int(r), int(c) + 1) for r, c in best}
    caption = "Mean ± sample standard deviation over seeds and folds, on the test images. The best is in bold."
    if any(arm.is_candidate for arm in arms):
        caption += f" The grid's variants are never in bold: report `{SELECTED}`, which was chosen on validation."
    if any(arm.repeats for arm in arms):
        caption += " Seeds that gave identical runs count once."
    if any(paper := [reported(data, arm) for arm in arms]):
        header.append(f"The paper's {metric_title(data.primary)}")
        rows = [[*row, figure] for row, figure in zip(rows, paper, strict=True)]
        caption += " The last column is quoted from Gong et al., and was not measured here."
    if data.baselines:
        rows.append(["Predicting the mean", *(_cell(data, summarise_baseline(data, name)) for name in data.metrics)])
    return TextTable(name, title, header, rows, caption, bold=bold)


def detail_table(data: TargetResults) -> TextTable:
    """Each label's scores, of which the others are means."""
    classes, metrics = data.cohort.classes, data.cohort.target.class_metrics
    rows = [
        [arm.label, label, *(_cell(data, summarise(data, arm, f"{metric}_{label}")) for metric in metrics)]
        for arm in data.finished
        for label in classes
    ]
    header = ["Encoder", "Label", *map(metric_title, metrics)]
    return TextTable(
        "labels", "Each label", header, rows if metrics else [], "Thresholds are in results.csv.", labels=2
    )


def score_tables(data: TargetResults) -> list[TextTable]:
    grids = [_scores(data, [arm for arm in data.arms if arm.is_base], "encoders", "Encoders")]
    if varied := {arm.encoder for arm in data.arms if not arm.is_base}:
        # With the rows that they vary, or a variant that lost to its own default could be in bold.
        grids.append(_scores(data, [arm for arm in data.arms if arm.encoder in varied], "variants", "Variants"))
    return [*grids, _tuning_table(data)]


def _is_frozen_twin(arm: ArmResults, tuned: ArmResults) -> bool:
    is_alike = all(name.startswith("finetune.") for name in departures(arm.method, tuned.method))
    return is_alike and arm.encoder == tuned.encoder and not (arm.method.finetune.blocks or arm.is_selected)


def _tuning_table(data: TargetResults) -> TextTable:
    """Only of arms that differ in nothing else, or the head's gain would be credited to fine-tuning."""
    rows = []
    for tuned in (arm for arm in data.contenders if arm.method.finetune.blocks and not arm.is_selected):
        if frozen := next((arm for arm in data.contenders if _is_frozen_twin(arm, tuned)), None):
            a, b = (summarise(data, arm, data.primary) for arm in (frozen, tuned))
            rows.append([tuned.label, _cell(data, a), _cell(data, b), f"{b['mean'] - a['mean']:+.3f}"])
    header, caption = (
        ["Encoder", "Frozen", "Fine-tuned", "Difference"],
        f"{metric_title(data.primary)} on the test images.",
    )
    return TextTable("fine-tuning", "Partial fine-tuning", header, rows, caption)


def comparison_table(data: TargetResults) -> TextTable:
    rows = []
    for row in compare(data):
        gap = f"{row['difference']:.3f}", interval_text(row["low"], row["high"])
        rows.append([row["a"], row["b"], *gap, p_text(row["p_holm"]), row["distinguishable"]])
    header = ["Ahead", "Behind", f"{metric_title(data.primary)} gap", "95% interval", "Adjusted p", "Distinguishable"]
    caption = (
        f"Paired on the same test {data.unit}. The intervals cover the choice of {data.unit} and, with two seeds "
        "or more, the noise of training. Each interval stands alone, while p is Holm-adjusted for the whole table, "
        "so the two can disagree."
    )
    return TextTable("comparisons", "Which gaps are real", header, rows, caption, labels=2)
