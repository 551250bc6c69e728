"""A model's card: what a colleague must know of it, with no file name, path or patient id."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uwfmil.cohort.splits import describe_split
from uwfmil.core.messages import interval_text, score_text
from uwfmil.method import dotted, unused_settings
from uwfmil.report.results.clinical import finest_level
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.graders import Predictions, beside_graders
from uwfmil.report.results.operating import aim_of, larger_levels_text, levels
from uwfmil.report.sections.choices import choices_table
from uwfmil.report.sections.clinical import ACCURACY, CELLS, figure_text
from uwfmil.report.sections.covariates import added_value_sentences, covariates_table, joint_method_text
from uwfmil.report.sections.graders import comparison_table
from uwfmil.report.sections.methods import method_text
from uwfmil.report.sections.participants import participant_tables
from uwfmil.report.tables.text_table import TextTable, markdown_text
from uwfmil.stats.bootstrap import Tested
from uwfmil.stats.clinical import Cases, cases_of, clinical_figures
from uwfmil.stats.screening import Answers, OperatingPoint

SCORES_HEADING = "## Expected scores"
LIMITS_HEADING = "## Limits"
GENERAL_LIMITS = [
    "It is research software's output, and not a medical device.",
    "Its scores are from cross-validation within one cohort. Expect lower ones at another site or on another device, "
    "and lower ones still if its encoder or settings were chosen by their scores on this cohort.",
    "Its probabilities, PPV and NPV hold at this cohort's prevalence.",
    "It gives every image one of its own labels, whatever disease the image shows.",
    "The `unfamiliar` column marks images that are far from those it trained on. It does not mark its mistakes.",
]


class CardEvidence(NamedTuple):
    """The held-out predictions that a card reports, and the thresholds in the model's file."""

    tested: Tested
    answers: Mapping[str, Answers]  # by question, for each of `tested.rows`
    points: Mapping[str, OperatingPoint]  # by question. Empty where no sensitivity or specificity was asked for


def describe_model(data: TargetResults, evidence: CardEvidence, code: str) -> str:
    """In Markdown. `data` is the cross-validation whose heads the model holds."""
    flow, _, cohort, _ = participant_tables(data)
    parts = [
        "# Model card",
        f"Made by uwfmil {code}.",
        "## Cohort",
        markdown_text(f"{data.cohort.describe(data.audit.usable)}."),
        *(table.markdown() for table in (flow, cohort) if table.rows),
        "## Encoder and method",
        markdown_text(method_text(data, data.arms[:1])),
        *_choice_parts(data),
        *_covariate_parts(data),
        markdown_text(_joining_text(data, evidence.points)),
        SCORES_HEADING,
        *map(markdown_text, added_value_sentences(data)),
        _evaluation_text(data),
        scores_table(data, evidence.tested).markdown(),
        *clinical_parts(data, evidence),
        *_grader_parts(data, evidence),
        LIMITS_HEADING,
        "\n".join(f"- {line}" for line in _limits(data, evidence.points)),
        "## Settings",
        _settings_table(data).markdown(),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def expected_scores_in(description: str) -> str:
    """That section of a card, without its heading."""
    return description.partition(f"\n{SCORES_HEADING}\n")[2].partition(f"\n{LIMITS_HEADING}\n")[0].strip()


def _choice_parts(data: TargetResults) -> list[str]:
    table = choices_table(data.arms[:1])
    if not table.rows:
        return []
    return [f"{table.title}, one for each fold:", table.markdown(), markdown_text(table.caption)]


def _covariate_parts(data: TargetResults) -> list[str]:
    if not data.cohort.covariates:
        return []
    needs = "`predict` needs these columns beside each image:"
    return [markdown_text(joint_method_text(data)), needs, covariates_table(data).markdown()]


def _joining_text(data: TargetResults, points: Mapping[str, OperatingPoint]) -> str:
    text = (
        f"That was done in each of {len(data.audit.folds)} folds, and the model holds all their heads. "
        "Its output is the mean of theirs, on a common scale."
    )
    if data.cohort.target.has_classes:
        text += (
            " In place of each head's own, it has one calibration and one set of thresholds or cut points, "
            "fitted to the pooled out-of-fold outputs."
        )
    aim = aim_of(data)
    if aim:
        thresholds = ", ".join(f"{point.threshold:.4g} for {question}" for question, point in points.items())
        text += f" For a {aim[0]} of {aim[1]:g} by {data.cohort.unit}, the threshold is {thresholds}."
    return text


def _evaluation_text(data: TargetResults) -> str:
    text = (
        f"From {describe_split(data.cohort)}. Each {data.cohort.unit} was scored by the one head that had never seen it"
    )
    if data.cohort.target.has_classes:
        text += f", with the calibration and thresholds fitted again to other {data.unit} only"
    return (
        f"{text}. The heads together tend to do better than one, most of all where they are weak. "
        f"The 95% intervals are over {data.unit}."
    )


def scores_table(data: TargetResults, tested: Tested) -> TextTable:
    resampled = data.resampled(tested)
    rows = []
    # Those of a time to an event include the figures at its horizon, which no question's table gives.
    for metric in resampled if data.cohort.target.needs_time else data.metrics:
        estimate = data.resampler.interval(resampled[metric])
        title = data.cohort.target.title(metric)
        rows.append([title, score_text(estimate.value), interval_text(estimate.low, estimate.high)])
    return TextTable("", "", ["Score", "Value", "95% interval"], rows)


def clinical_parts(data: TargetResults, evidence: CardEvidence) -> Sequence[str]:
    """The table of each question's figures and counts, and its caption. None for a target that asks no question."""
    rows = []
    titles = ACCURACY | CELLS
    for question, answers in evidence.answers.items():
        for level, units in levels(data).items():
            cases = cases_of(evidence.tested.rows, answers, units)
            figures = {row["metric"]: row for row in clinical_figures(data.resampler, [cases])}
            positives = f"{cases.answers.positive.sum():,} of {len(cases.rows):,}"
            rows.append([question, level, positives, *(figure_text(figures[metric]) for metric in titles)])
    if not rows:
        return []
    table = TextTable("", "", ["Positive", "By", "Positives", *titles.values()], rows, labels=2)
    sentences = (
        f"Every row is for the model's own thresholds, as `predict` applies them to each {data.cohort.unit}.",
        "Each AUROC is its question's own.",
        larger_levels_text(data),
        "The interval of a figure of 0 or 1 is Clopper and Pearson's, which is wider.",
    )
    return [table.markdown(), " ".join(filter(None, sentences))]


def _grader_parts(data: TargetResults, evidence: CardEvidence) -> Sequence[str]:
    rows = evidence.tested.rows
    answers = {(finest_level(data), question): [Cases(rows, own)] for question, own in evidence.answers.items()}
    comparisons = beside_graders(data, Predictions([evidence.tested], answers))
    table = comparison_table(data, [{"model": "This model", **row} for row in comparisons])
    if not table.rows:
        return []
    return [table.markdown(), markdown_text(table.caption)]


def _limits(data: TargetResults, points: Mapping[str, OperatingPoint]) -> list[str]:
    own = [f"For {question}, {point.note}." for question, point in points.items() if point.note]
    if not data.has_patients:
        own.append("The cohort had no patient ids, so its scores may flatter, and a threshold may miss its target.")
    if data.cohort.unit != "image":
        own.append(f"It reads all of one {data.cohort.unit}'s images together. With fewer views it may do worse.")
    if data.cohort.target.needs_time:
        own.append("It assumes proportional hazards, and censoring that says nothing of the risk.")
    return [*map(markdown_text, own), *GENERAL_LIMITS]


def _settings_table(data: TargetResults) -> TextTable:
    method = data.arms[0].method
    unused = unused_settings(method)
    rows = [[name, str(value).lower()] for name, value in dotted(method).items() if name not in unused]
    return TextTable("", "", ["Setting", "Value"], rows, labels=2)
