"""The section on what the images add to the covariates, and the words on them in Methods and in a model's card."""

from collections.abc import Iterator

import numpy as np

from uwfmil.cohort.covariates.reading import kind_text
from uwfmil.core.errors import listed
from uwfmil.core.messages import interval_text, metric_title, score_text
from uwfmil.report.results.added_value import AddedValue, added_values
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.summary import summarise
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import MIN_GROUPS

MAX_IN_HEADLINE = 3
CHANCE = {"auroc": 0.5, "c_index": 0.5, "qwk": 0.0}


def covariate_names(data: TargetResults) -> str:
    return listed(covariate.name for covariate in data.cohort.covariates)


def added_value_sentences(data: TargetResults) -> list[str]:
    found = added_values(data)
    sentences = [_in_words(data, added) for added in found[:MAX_IN_HEADLINE]]
    if found and summarise(data, found[0].alone, data.primary)["mean"] <= CHANCE.get(data.primary, -np.inf):
        sentences.append("The covariates alone do no better than chance, so a gain over them says little.")
    return sentences


def _in_words(data: TargetResults, added: AddedValue) -> str:
    text = (
        f"The covariates alone ({covariate_names(data)}) have a mean {metric_title(data.primary)} of "
        f"{_mean_text(data, added.alone)}, and with the images, as {added.both.label}, {_mean_text(data, added.both)}. "
        f"The paired gain is {score_text(added.gain.value)}"
    )
    if np.isnan(added.gain.low):
        return f"{text}, but there are too few test patients to say whether that is chance."
    if not _runs_using_images(added.both):
        return f"{text}: the images did not help on any run's held-out examples, and so were given no weight."
    if added.gain.low > 0:
        verdict = "The images add to the covariates."
    elif added.gain.high < 0:
        verdict = "The images make it worse."
    else:
        verdict = "That does not show that the images add anything."
    return f"{text} (95% interval {interval_text(added.gain.low, added.gain.high)}). {verdict}"


def _runs_using_images(joint: ArmResults) -> int:
    return sum(any(run.about["image_weight"]) for run in joint.runs)


def _mean_text(data: TargetResults, arm: ArmResults | None) -> str:
    return score_text(summarise(data, arm, data.primary)["mean"]) if arm else ""


def covariates_section(data: TargetResults, _: Report) -> Iterator[TextTable]:
    if data.cohort.covariates:
        yield _gain_table(data)
        yield covariates_table(data)


def _gain_table(data: TargetResults) -> TextTable:
    rows = []
    for alone, images, both, gain in added_values(data):
        means = [_mean_text(data, arm) for arm in (alone, images, both)]
        used = _runs_using_images(both)
        interval = interval_text(gain.low, gain.high)
        rows.append([both.label, *means, score_text(gain.value), interval, f"{used} of {len(both.runs)}"])
    header = ["Encoder", "Covariates", "Images", "Both", "Gain", "95% interval", "Runs that used the images"]
    caption = (
        f"Mean {metric_title(data.primary)} over runs. The gain is that of both over the covariates alone, paired on "
        f"the same test {data.unit}, and is positive where both do better. A run gives the images no weight where they "
        "did not help on its own held-out examples. Each interval is for its own row: with several rows, see the "
        "adjusted p under Scores."
    )
    return TextTable("added-value", "The gain over the covariates alone", header, rows, caption)


def covariates_table(data: TargetResults) -> TextTable:
    examples = [data.cohort.covariate_values[row] for row in data.audit.usable]
    rows = []
    for covariate in data.cohort.covariates:
        missing = sum(not values[covariate.name] for values in examples)
        rows.append([covariate.name, kind_text(covariate, examples), f"{missing:,} of {len(examples):,}"])
    return TextTable("covariates", "The covariates", ["Column", "Read as", "Missing"], rows, labels=2)


def alone_method_text(data: TargetResults) -> str:
    return (
        f"The covariates ({covariate_names(data)}) were coded on each fold's training and validation patients. Numbers "
        "were standardised, and could bend at four knots; categories got an indicator each; a missing number was "
        f"filled with the mean; and missingness got an indicator, like a category, where {MIN_GROUPS} patients or more "
        f"shared it. A linear model of these terms was fitted on {data.cohort.target.full_batch_loss().phrase}, with "
        "ridge penalties for the straight terms and for the bends chosen by cross-validation over those patients."
    )


def joint_method_text(data: TargetResults) -> str:
    """It follows the text on how the images' head was fitted."""
    return (
        f"{alone_method_text(data)} The head's outputs were then added to that model's, with a non-negative weight and "
        "a penalised correction to the covariates' weights, all fitted to predictions for patients that neither had "
        "trained on. The decision rule was fitted anew to the cross-validated result."
    )
