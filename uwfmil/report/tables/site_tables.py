"""A site's figures beside its model's card, as the tables and sentences that `predict` prints and its report shows."""

import math

from uwfmil.core.errors import listed
from uwfmil.core.messages import count_text, counted, estimate_text, interval_text, metric_title, score_text
from uwfmil.report.results.clinical import ALL, finest_level
from uwfmil.report.results.operating import larger_levels_text
from uwfmil.report.results.promises import JUDGED, Judged, Verdict, differ, estimate_of
from uwfmil.report.results.site import Site
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.screening import PROPORTIONS

VERDICTS = {Verdict.MET: "met", Verdict.UNSURE: "unsure", Verdict.MISSED: "NOT MET", Verdict.NONE: ""}
BESIDE_THE_CARD = ["The card", "Target", "Promise"]
FAR = 0.5  # a site's distance beyond which it is said to differ. docs/findings.md has those of real sites


def scores_table(site: Site) -> TextTable:
    """The target's own scores."""
    title = site.card.target.title
    heading = f"On {counted(len(site.scored_rows), f'labelled {site.noun}')}"
    if site.is_scored_on_seen:
        heading += " that it trained on"
    rows = [[title(figure.metric), *_cells(figure)] for figure in site.figures if not figure.question]
    return _without_empty_columns(
        TextTable("scores", "Scores", [heading, "Score", "95% interval", *BESIDE_THE_CARD], rows)
    )


def questions_table(site: Site) -> TextTable:
    """Each question's figures for everyone, at each level."""
    rows = []
    for figure in site.figures:
        if figure.group == ALL and figure.metric in (*PROPORTIONS, "auroc"):
            rows.append([figure.question, figure.level, metric_title(figure.metric), *_cells(figure)])
    header = ["Positive", "By", "Figure", "Here", "95% interval", *BESIDE_THE_CARD]
    sentences = (
        "At the model's own thresholds.",
        larger_levels_text(site.results) if rows else "",
        "A figure is held to its target, if it has one, or else to the card's.",
        "`unsure` is worse, but by no more than chance can explain.",
        "PPV and NPV change with prevalence, and are not judged.",
    )
    caption = " ".join(filter(None, sentences))
    return _without_empty_columns(TextTable("questions", "Each question", header, rows, caption, labels=3))


def _cells(figure: Judged) -> list[str]:
    value, low, high, _ = figure.estimate
    on_card = estimate_text(*estimate_of(figure.promised)[:3]) if figure.promised else ""
    aim = f"{figure.aim:g}" if figure.aim else ""
    return [score_text(value), interval_text(low, high), on_card, aim, VERDICTS[figure.verdict]]


def _without_empty_columns(table: TextTable) -> TextTable:
    kept = [number for number in range(len(table.header)) if any(row[number] for row in table.rows)]
    table.header = [table.header[number] for number in kept]
    table.rows = [[row[number] for number in kept] for row in table.rows]
    return table


def referrals_table(site: Site) -> TextTable:
    rows = []
    for question, rate in site.referral_rates.items():
        promised = site.promise.referral_rate(question)
        on_card = ""
        comparison = ""
        if promised:
            on_card = estimate_text(*estimate_of(promised)[:3])
            comparison = "no clear difference"
            if differ(rate, estimate_of(promised)):
                comparison = "higher here" if rate.value > promised.value else "lower here"
        rows.append([question, estimate_text(*rate[:3]), on_card, comparison])
    header = ["Referral rate", f"Here, of {counted(len(site.new_rows), site.noun)}", "The card", "Comparison"]
    caption = (
        "The share for which the model answers yes, with or without a label. It follows the site's prevalence as well "
        "as its camera: a change is a reason to look, and no change is no proof."
    )
    return _without_empty_columns(TextTable("referrals", "Referral rate", header, rows, caption))


def distance_sentence(site: Site) -> str:
    """Empty where the distance cannot be measured."""
    if site.distance is None:
        return ""
    text = (
        f"As a whole, these images are at a distance of {site.distance:.2f} from the training images "
        "(0 is the same kind of images, and 1 is as far as a typical training image is from their centre)."
    )
    if site.distance > FAR and not site.card.recalibrated_from:
        text += " That is a different site or camera, where the card's figures may not hold."
        if not site.scored_rows:
            text += " Only labels can tell: grade about 50 of them, and predict again with those."
    return text


def outcome_sentences(site: Site) -> list[str]:
    """How many positives were found, for each question that a threshold could be set for."""
    if not site.scored_rows or not site.card.target.screens(site.clinical.referable):
        return []
    counts: dict[str, dict[str, float]] = {}
    for figure in _headline_figures(site):
        if figure.question:
            counts.setdefault(figure.question, {})[figure.metric] = figure.estimate.value
    sentences = []
    for question, cells in counts.items():
        outcomes = []
        for verb, kind, right, wrong in (("found", "positive", "tp", "fn"), ("cleared", "negative", "tn", "fp")):
            total = int(cells[right] + cells[wrong])
            if total:
                outcomes.append(f"{verb} {count_text(cells[right])} of {counted(total, f'{kind} {site.noun}')}")
        sentences.append(f"For {question}, it {', and '.join(outcomes)}.")
    return sentences


def is_promise_missed(site: Site) -> bool:
    return any(figure.verdict == Verdict.MISSED for figure in _headline_figures(site))


def verdict_sentences(site: Site) -> list[str]:
    """Plainly, where the card's promise is not met. Empty where there are no labels, or only training images."""
    if not site.scored_rows or site.is_scored_on_seen:
        return []
    figures = _headline_figures(site)
    if not any(figure.promised or figure.aim for figure in figures):
        if site.card.promise:
            return ["The card has no figures for this question."]
        return ["This model has no card's figures to compare; `uwfmil train` stores those, and sets a threshold."]

    missed = [figure for figure in figures if figure.verdict == Verdict.MISSED]
    sentences = [f"The card's promise is not met here: {_shortfall(site, figure)}." for figure in missed]
    absent_classes = [name for name, count in site.card.target.tally(site.results.cohort.labels()).items() if not count]
    if absent_classes and any(not figure.question for figure in missed):
        sentences.append(f"No {site.noun} here is labelled {listed(absent_classes)}, which alone can lower that score.")
    for figure in figures:
        if figure.verdict == Verdict.UNSURE and figure.aim:
            sentences.append(f"The target may be missed: {_shortfall(site, figure)}. More labels would tell.")
        is_unmeasured = math.isnan(figure.estimate.value) and figure.metric in ("sensitivity", "specificity")
        if is_unmeasured and figure.promised and site.card.target.screens(site.clinical.referable):
            absent = "positive" if figure.metric == "sensitivity" else "negative"
            sentences.append(
                f"For {figure.question}, no labelled {site.noun} is {absent}, so {figure.metric} is unknown."
            )
    if any(figure.question and figure.metric == "auroc" for figure in missed):
        sentences.append("`uwfmil recalibrate` can move the thresholds, but only training again can raise an AUROC.")
    elif missed and site.card.target.can_be_refitted:
        sentences.append("`uwfmil recalibrate` refits the calibration and thresholds to these labels.")
    if not sentences and any(figure.verdict for figure in figures):
        sentences.append("No figure here is worse than the card's by more than chance can explain.")
    return sentences


def _headline_figures(site: Site) -> list[Judged]:
    """Those of each question for every example, and then the target's own."""
    if not site.scored_rows:
        return []
    level = finest_level(site.results)
    of_questions = [figure for figure in site.figures if figure.group == ALL and figure.level == level]
    return of_questions + [figure for figure in site.figures if not figure.question]


def _shortfall(site: Site, figure: Judged) -> str:
    name = site.card.target.title(figure.metric)
    if figure.question:
        assert figure.metric in JUDGED
        name = f"for {figure.question}, {'AUROC' if figure.metric == 'auroc' else figure.metric}"
    wanted = (
        f"a target of {figure.aim:g}" if figure.aim else f"the card's {score_text(estimate_of(figure.promised).value)}"
    )
    return f"{name} is {estimate_text(*figure.estimate[:3])}, against {wanted}"
