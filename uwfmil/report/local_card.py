"""The card of a recalibrated model: the local sample and its figures, and then the card that it had."""

import re

from uwfmil.core.messages import counted, estimate_text, metric_title
from uwfmil.core.version import __version__
from uwfmil.mil.saved.fold_ensemble import CROSS_FIT_PARTS, RuleSettings
from uwfmil.mil.saved.local_rule import is_one_sided, needs_sentences
from uwfmil.mil.saved.promise import Promise
from uwfmil.report.card import LIMITS_HEADING, SCORES_HEADING, CardEvidence, clinical_parts, scores_table
from uwfmil.report.results.clinical import ALL, finest_level
from uwfmil.report.results.promises import estimate_of
from uwfmil.report.results.site import Site
from uwfmil.report.tables.text_table import TextTable, markdown_text

COMPARED = ("sensitivity", "specificity", "brier")
USELESS = 0.2  # a specificity or a sensitivity under this, as the price of the other, gets a warning
LIMITS = [
    "It is research software's output, and not a medical device.",
    "Its probabilities, grades, PPV and NPV hold for patients and a camera like the local sample's, at its prevalence.",
    "Recalibration moves where the lines are drawn. It does not make the model better at telling eyes apart.",
    "A small sample gives wide intervals. Check the model on further patients with `uwfmil predict`.",
]


def describe_recalibrated(
    sample: Site, settings: RuleSettings, evidence: CardEvidence, promise: Promise, source_hash: str
) -> str:
    """In Markdown, with no file name, path or patient id."""
    data = sample.results
    warnings = sample_warnings(sample, settings, promise)
    parts = [
        "# Model card",
        f"Recalibrated by uwfmil {__version__}, from the model whose SHA-256 is {source_hash}.",
        "## Local cohort",
        markdown_text(_cohort_text(sample)),
        "## Recalibration",
        markdown_text(_method_text(sample, settings, evidence)),
        SCORES_HEADING,
        f"Cross-validated on the local sample: its {data.unit} were dealt into {CROSS_FIT_PARTS} parts, and each part "
        f"was judged by a recalibration on the others. The 95% intervals are over {data.unit}.",
        _before_and_after(sample, promise).markdown(),
        *clinical_parts(data, evidence),
        scores_table(data, evidence.tested).markdown(),
        LIMITS_HEADING,
        "\n".join(f"- {line}" for line in [*map(markdown_text, warnings), *LIMITS]),
        "## The cohort that it was trained on",
        _earlier_card(sample.card.description),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _cohort_text(sample: Site) -> str:
    cohort = sample.results.cohort
    if not sample.results.has_patients:
        return f"{cohort.describe()}. With no patient ids, each {sample.noun} counts as a patient."
    return f"{cohort.describe()}, of {counted(len(set(sample.patients(sample.scored_rows))), 'patient')}."


def _method_text(sample: Site, settings: RuleSettings, evidence: CardEvidence) -> str:
    labels = sample.scored.truth
    sentences = ["The encoder and the heads are unchanged."]
    if not settings.target.has_classes:
        sentences.append("Their prediction goes through a straight line that was fitted to the local sample.")
    elif not is_one_sided(settings, labels):
        sentences.append(
            "The calibration, and any cut points, were moved to fit the local sample, under a prior that keeps their "
            "shape where it says little."
        )
    if settings.aim:
        kind, share = settings.aim
        thresholds = ", ".join(f"{point.threshold:.4g} for {question}" for question, point in evidence.points.items())
        sentences.append(f"For a {kind} of {share:g} by {sample.noun}, the threshold is {thresholds}.")
        sentences += needs_sentences(settings, labels, sample.patients(sample.scored_rows))
        sentences.append("The fewer they are, the further the threshold errs on the safe side.")
    return " ".join(sentences)


def sample_warnings(sample: Site, settings: RuleSettings, promise: Promise) -> list[str]:
    """`promise` is the new card's."""
    return _gaps_in(sample, settings) + _cost_warnings(sample, promise)


def _cost_warnings(sample: Site, promise: Promise) -> list[str]:
    """Any target can be met by giving everyone the same answer, so it says where the threshold comes near that."""
    if promise.aim is None:
        return []
    other, answer = ("specificity", "yes") if promise.aim[0] == "sensitivity" else ("sensitivity", "no")
    warnings = []
    for figure in promise.figures:
        if (figure.metric, figure.level) == (other, finest_level(sample.results)) and figure.value < USELESS:
            warnings.append(
                f"For {figure.question}, the target leaves a {other} of {figure.value:.2f}, so the model answers "
                f"{answer} for nearly everyone. More labels may move the threshold; if not, it needs training here."
            )
    return warnings


def _gaps_in(sample: Site, settings: RuleSettings) -> list[str]:
    """What the sample could not show."""
    if is_one_sided(settings, sample.scored.truth):
        assert settings.aim
        absent, unknown = (
            ("negative", "specificity") if settings.aim[0] == "sensitivity" else ("positive", "sensitivity")
        )
        return [
            f"The local sample has no {absent}, so its {unknown} is unknown. Only the threshold was set: the "
            "probabilities and any cut points are still those of the first cohort."
        ]
    tally = settings.target.tally(sample.results.cohort.labels())
    absent = ", ".join(name for name, count in tally.items() if not count)
    if absent:
        return [f"The local sample has no {sample.noun} labelled {absent}, so nothing here shows how those are graded."]
    return []


def _before_and_after(sample: Site, promise: Promise) -> TextTable:
    """The main figures on the local sample, with the model as it was and as it is."""
    level = finest_level(sample.results)
    rows = []
    for figure in sample.figures:
        if figure.group == ALL and figure.level == level and figure.metric in COMPARED:
            title = f"{metric_title(figure.metric)}, {figure.question}"
        elif not figure.question and figure.metric == sample.results.primary:
            title = sample.card.target.title(figure.metric)
        else:
            continue
        after = estimate_of(promise.figure(figure.metric, figure.question, figure.level))
        rows.append([title, estimate_text(*figure.estimate[:3]), estimate_text(*after[:3])])
    return TextTable("", "", ["On the local sample", "Before", "After"], rows)


def _earlier_card(description: str) -> str:
    if not description:
        return "It was one run of a sweep, whose report describes that cohort."
    body = description.removeprefix("# Model card\n").strip()
    lead = "This is the card that the model had before. Its thresholds and figures are no longer this file's."
    return f"{lead}\n\n{re.sub(r'^#', '##', body, flags=re.MULTILINE)}"
