"""The section on a time to an event, and its sentences for Methods."""

from collections.abc import Iterator
from functools import partial

from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import estimate_text
from uwfmil.report.drawing.survival import horizon_calibration, kaplan_meier
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.survival import horizon_estimates, horizon_of, horizon_rows, risk_thirds
from uwfmil.report.sections.items import Illustration, Item, featured
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.targets.survival import HORIZON_TITLES

ONE_SEED = "The test folds of one seed are pooled."
CUTS = "Each run's thirds were cut on the held-out risks of its training and validation sets."


def survival_section(data: TargetResults, _: Report) -> Iterator[Item]:
    arms, more = featured(data.contenders)
    if not data.cohort.target.needs_time or not arms:
        return
    horizon = horizon_of(data)
    caption = f"{CUTS} {ONE_SEED} Bands are 95% intervals over {data.unit}, and the dotted line is the horizon.{more}"
    yield Illustration("kaplan-meier", "Kaplan–Meier curves by risk", caption, partial(kaplan_meier, data, arms))
    yield _thirds_table(data)
    yield _horizon_table(data)
    caption = (
        f"In quantiles of the predicted probability, with 95% intervals over {data.unit}. {ONE_SEED} "
        f"A group has no point if none of it was followed to {horizon:g}.{more}"
    )
    draw = partial(horizon_calibration, data, arms)
    yield Illustration("horizon-calibration", f"Calibration at the horizon of {horizon:g}", caption, draw)


def _thirds_table(data: TargetResults) -> TextTable:
    rows = []
    for arm in data.contenders:
        for name, tested in risk_thirds(data, arm).items():
            estimates = horizon_estimates(data, [tested])
            shares = [estimate_text(*estimates[metric][:3]) for metric in ("observed", "expected")]
            events = f"{int(tested.scored.truth[:, 1].sum()):,} of {len(tested.rows):,}"
            rows.append([arm.label, name, events, *shares])
    horizon = horizon_of(data)
    header = ["Encoder", "Risk", "Events at any time", f"Observed by {horizon:g}", f"Expected by {horizon:g}"]
    caption = f"The observed share is Kaplan and Meier's, and the expected one the mean prediction. {ONE_SEED}"
    return TextTable("thirds", "Thirds of risk", header, rows, caption, labels=2)


def _horizon_table(data: TargetResults) -> TextTable:
    labels = {(arm.encoder, arm.variant, arm.fraction): arm.label for arm in data.contenders}

    def line_of(row: Json) -> tuple[str | None, str]:
        return labels.get((row["encoder"], row["variant"], row["label_fraction"])), row["group"]

    rows = []
    for (label, group), figures in grouped((line_of(row), row) for row in horizon_rows(data)).items():
        if label:
            cells = {row["metric"]: estimate_text(row["value"], row["low"], row["high"]) for row in figures}
            events = f"{figures[0]['positives']:,} of {figures[0]['cases']:,}"
            rows.append([label, group, events, *(cells[metric] for metric in HORIZON_TITLES)])
    header = ["Encoder", "Group", "Events by then", *HORIZON_TITLES.values()]
    caption = (
        f"Of the event by {horizon_of(data):g}, in the time column's unit, allowing for censoring; --horizon sets "
        "another time. On each seed's test folds together, as a mean over seeds. "
        f"The 95% intervals are over {data.unit}."
    )
    return TextTable("horizon", f"At the horizon of {horizon_of(data):g}", header, rows, caption, labels=2)


def survival_sentences(data: TargetResults) -> Iterator[str]:
    """For Methods."""
    if not data.cohort.target.needs_time:
        return
    yield "Discrimination was Harrell's C on each test set, with tied risks counting half."
    yield f"Kaplan–Meier curves are by thirds of risk. {CUTS}"
    yield (
        f"At a horizon of {horizon_of(data):g}, the cumulative/dynamic AUROC and the Brier score were weighted by the "
        "inverse probability of censoring, and the mean predicted probability was compared with the Kaplan–Meier "
        "estimate, on each seed's test folds together. Censoring was assumed to be independent of the risk, "
        "and competing events were not modelled."
    )
