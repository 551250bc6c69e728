"""The headline, and the section of scores and comparisons."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from uwfmil.core.files import Json
from uwfmil.core.messages import interval_text, mean_text, metric_title, score_text
from uwfmil.method import departures
from uwfmil.report.drawing import plots
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.comparisons import compare
from uwfmil.report.results.selection import SELECTED
from uwfmil.report.results.subgroups import pooled_scores
from uwfmil.report.results.summary import summarise, summarise_baseline
from uwfmil.report.sections.clinical import screening_headline
from uwfmil.report.sections.covariates import added_value_sentences
from uwfmil.report.sections.items import Illustration, Item
from uwfmil.report.sections.paper import reported
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable


def headline(data: TargetResults) -> list[str]:
    """The sentences that open a data set's part of the page."""
    summaries = [(summarise(data, arm, data.primary), arm) for arm in data.contenders]
    ranked = [(summary, arm) for summary, arm in summaries if summary["n"]]
    if not ranked:
        return ["No run has a score yet."]
    ranked.sort(key=lambda pair: -data.direction(data.primary) * pair[0]["mean"])

    summary, best = ranked[0]
    metric = metric_title(data.primary)
    if len(ranked) == 1:
        sentence = f"{best.label} has a mean {metric} of {summary['mean']:.3f}"
    elif data.cohort.target.higher_is_better(data.primary):
        sentence = f"{best.label} has the highest mean {metric}, {summary['mean']:.3f}"
    else:
        sentence = f"{best.label} has the lowest mean {metric}, {summary['mean']:.3f}"
    interval = interval_text(summary["low"], summary["high"])
    if interval:
        sentence += f" (95% interval {interval})"

    lines = [*added_value_sentences(data), f"{sentence}."]
    if data.baselines:
        lines.append(f"Predicting the training mean gives {summarise_baseline(data, data.primary)['mean']:.3f}.")
    top_two = [arm.label for _, arm in ranked if arm.is_base][:2]
    lines += [_in_words(row) for row in compare(data) if {row["a"], row["b"]} == set(top_two)]
    return lines + screening_headline(data, best)


def _in_words(comparison: Json) -> str:
    gap = f"{comparison['difference']:.3f} {metric_title(comparison['metric'])}"
    lead = f"{comparison['a']} is ahead of {comparison['b']} by {gap}"
    if not comparison["distinguishable"]:
        return f"{lead}, but there are too few test patients to say whether that is chance."
    interval = f"{comparison['low']:.3f} to {comparison['high']:.3f}"
    verdict = "distinguishable" if comparison["distinguishable"] == "yes" else "not distinguishable"
    return (
        f"{lead} (95% interval {interval}, adjusted p {_p_text(comparison['p_holm'])}). "
        f"This gap is {verdict} from chance."
    )


def _p_text(p: float) -> str:
    if np.isnan(p):
        return ""
    if p < 0.001:
        return "< 0.001"
    return f"{p:.3f}"


def scores_section(data: TargetResults, _: Report) -> Iterator[Item]:
    yield _score_table(data, [arm for arm in data.arms if arm.is_base], "encoders", "Encoders")
    varied = {arm.encoder for arm in data.arms if not arm.is_base}
    # With the rows that they vary, or a variant that lost to its own default could be in bold.
    yield _score_table(data, [arm for arm in data.arms if arm.encoder in varied], "variants", "Variants")
    yield _tuning_table(data)
    if data.finished:
        title = f"{metric_title(data.primary)} with intervals"
        caption = f"The dot is the mean, the bar its 95% interval over test {data.unit}, and each grey tick one run."
        yield Illustration("scores", title, caption, partial(plots.scores, data))
        yield _label_table(data)
        yield _comparison_table(data)


def _cell(data: TargetResults, summary: Json) -> str:
    is_incomplete = any(len(arm.runs) < arm.planned for arm in data.arms)
    return mean_text(summary["mean"], summary["std"], summary["n"], summary["planned"], count=is_incomplete)


def _score_table(data: TargetResults, arms: list[ArmResults], name: str, title: str) -> TextTable:
    header = ["Encoder", *map(data.cohort.target.title, data.metrics)]
    rows = []
    for arm in arms:
        rows.append([arm.label, *(_cell(data, summarise(data, arm, metric)) for metric in data.metrics)])

    tested = f"the test {data.cohort.unit}s"
    caption = f"Mean ± sample standard deviation over seeds and folds, on {tested}. The best is in bold."
    if any(arm.is_candidate for arm in arms):
        caption += f" The grid's variants are never in bold: report `{SELECTED}`, which was chosen on validation."
    if any(arm.repeats for arm in arms):
        caption += " Seeds that gave identical runs count once."
    papers_figures = [reported(data, arm) for arm in arms]
    if any(papers_figures):
        header.append(f"The paper's {metric_title(data.primary)}")
        for row, figure in zip(rows, papers_figures, strict=True):
            row.append(figure)
        caption += " The last column is quoted from Gong et al., and was not measured here."
    if arms and data.baselines:
        rows.append(["Predicting the mean", *(_cell(data, summarise_baseline(data, name)) for name in data.metrics)])
    return TextTable(name, title, header, rows, caption, bold=_best_cells(data, arms))


def _best_cells(data: TargetResults, arms: list[ArmResults]) -> set[tuple[int, int]]:
    """The row and column of each metric's best mean, ties included."""
    cells: set[tuple[int, int]] = set()
    if len(arms) < 2:
        return cells
    for column, metric in enumerate(data.metrics, 1):
        means = {}
        for row, arm in enumerate(arms):
            mean = summarise(data, arm, metric)["mean"]
            if np.isfinite(mean) and not arm.is_candidate:
                means[row] = data.direction(metric) * mean
        cells |= {(row, column) for row, mean in means.items() if mean == max(means.values())}
    return cells


def _label_table(data: TargetResults) -> TextTable:
    """Each label's own scores, for a target that has them."""
    metrics = data.cohort.target.class_metrics
    rows = []
    if metrics:
        for arm in data.finished:
            pooled = pooled_scores(data, arm)
            for label in data.cohort.classes:
                names = [f"{metric}_{label}" for metric in metrics]
                over_runs = [_cell(data, summarise(data, arm, name)) for name in names]
                rows.append([arm.label, label, *over_runs, *(score_text(pooled[name].value) for name in names)])
    titles = [metric_title(metric) for metric in metrics]
    header = ["Encoder", "Label", *titles, *(f"Pooled {title}" for title in titles)]
    caption = (
        "First as means over runs, and then on each seed's test folds together. Quote the pooled figures for a label "
        "that a fold has only a few times. Thresholds are in results.csv."
    )
    return TextTable("labels", "Each label", header, rows, caption, labels=2)


def _tuning_table(data: TargetResults) -> TextTable:
    """Only of arms that differ in nothing else, or the head's gain would be credited to fine-tuning."""
    arms = [arm for arm in data.contenders if arm.uses_images and not (arm.is_selected or arm.is_joint)]
    rows = []
    for tuned in arms:
        twins = [arm for arm in arms if _is_frozen_twin(arm, tuned)]
        if tuned.method.tunes_encoder and twins:
            before = summarise(data, twins[0], data.primary)
            after = summarise(data, tuned, data.primary)
            difference = f"{after['mean'] - before['mean']:+.3f}"
            rows.append([tuned.label, _cell(data, before), _cell(data, after), difference])
    header = ["Encoder", "Frozen", "Fine-tuned", "Difference"]
    caption = f"{metric_title(data.primary)} on the test {data.cohort.unit}s."
    return TextTable("fine-tuning", "Partial fine-tuning", header, rows, caption)


def _is_frozen_twin(arm: ArmResults, tuned: ArmResults) -> bool:
    if arm.encoder != tuned.encoder or arm.method.tunes_encoder:
        return False
    return all(name.startswith("finetune.") for name in departures(arm.method, tuned.method))


def _comparison_table(data: TargetResults) -> TextTable:
    rows = []
    for row in compare(data):
        gap = f"{row['difference']:.3f}"
        interval = interval_text(row["low"], row["high"])
        rows.append([row["a"], row["b"], gap, interval, _p_text(row["p_holm"]), row["distinguishable"]])
    header = ["Ahead", "Behind", f"{metric_title(data.primary)} gap", "95% interval", "Adjusted p", "Distinguishable"]
    caption = (
        f"Paired on the same test {data.unit}. The intervals cover the choice of {data.unit} and, with two seeds "
        "or more, the noise of training. Each interval is for its own pair, while p is Holm-adjusted for the whole "
        "table, so the two can disagree."
    )
    return TextTable("comparisons", "Which gaps are real", header, rows, caption, labels=2)
