"""Assembles the page of an external validation, and writes each of its tables and figures as files too."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.core.files import write_text
from uwfmil.core.version import __version__
from uwfmil.report.page.figures import Started, finished, writing_figures
from uwfmil.report.page.write import template
from uwfmil.report.results.site import Site
from uwfmil.report.sections.items import Illustration
from uwfmil.report.sections.site import ALWAYS, WITH_LABELS, model_table
from uwfmil.report.tables import site_tables
from uwfmil.report.tables.text_table import TextTable


def write_site_report(site: Site, model_hashes: Sequence[str], page: Path, stem: str) -> None:
    """The names of the files in tables/ and figures/, beside the page, start with `stem`."""
    started: dict[str, list[Started]] = {}
    with writing_figures(page.parent / "figures") as figures:
        for title, section in (ALWAYS | WITH_LABELS if site.scored_rows else ALWAYS).items():
            for item in section(site):
                if isinstance(item, Illustration):
                    started.setdefault(title, []).append(figures.start(item, f"{stem}-{item.name}"))
                elif isinstance(item, TextTable) and item.rows:
                    item.write(page.parent / "tables", f"{stem}-{item.name}")
                    started.setdefault(title, []).append(item)
        sections = {title: finished(items) for title, items in started.items()}

    html = template("site.html").render(
        title=site.report.title,
        version=__version__,
        findings=_findings(site),
        verdicts=site_tables.verdict_sentences(site),
        is_missed=site_tables.is_promise_missed(site),
        sections=sections,
        methods=_methods(site),
        model=model_table(site, model_hashes),
    )
    write_text(page, html)


def _findings(site: Site) -> list[str]:
    if not site.scored_rows:
        lines = ["No image that was graded has a label, so nothing here says how often the model is right."]
    elif site.is_scored_on_seen:
        lines = ["This is no validation: the model was fitted to every labelled image here, so the scores flatter it."]
    else:
        lines = [f"Scored on {site.results.cohort.describe()}."]
    return [*lines, *site_tables.outcome_sentences(site), *filter(None, [site_tables.distance_sentence(site)])]


def _methods(site: Site) -> str:
    text = (
        f"The model was applied to each {site.noun} with its calibration, cut points and thresholds as its file has "
        "them. The card's figures are from cross-validation in the cohort that those were fitted to."
    )
    if site.scored_rows:
        text += (
            f" The 95% intervals are from {site.report.resamples:,} bootstrap resamples of {site.results.unit}, and "
            "Clopper and Pearson's for a figure of 0 or 1. A promise is not met where the site's figure is worse by "
            "more than the two facing half intervals, added in quadrature; a target has no interval."
        )
    return f"{text} A referral rate here has Wilson's interval, with a patient's images counted as one."
