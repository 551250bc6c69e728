"""What `predict` has to say once it has ended. It is plain data, so that a Slurm job can leave it for the command."""

from pathlib import Path

from uwfmil.core.config import Settings
from uwfmil.core.messages import counted
from uwfmil.imaging.reasons import by_reason
from uwfmil.report.results.site import Site
from uwfmil.report.tables import site_tables
from uwfmil.report.tables.text_table import TextTable
from uwfmil.workflows.predict.table import PredictionTable


class Summary(Settings):
    """In the order in which it is printed."""

    written: list[Path]
    notes: list[str]
    tables: list[TextTable]  # the site's figures beside the card's
    sentences: list[str]  # what those come to
    warnings: list[str]
    has_faults: bool  # an image could not be graded


def summary_of(table: PredictionTable, site: Site, written: list[Path], notes: list[str]) -> Summary:
    tables = [site_tables.scores_table(site), site_tables.questions_table(site), site_tables.referrals_table(site)]
    sentences = [
        site_tables.distance_sentence(site),
        *site_tables.outcome_sentences(site),
        *site_tables.verdict_sentences(site),
    ]
    return Summary(
        written=written,
        notes=notes,
        tables=[each for each in tables if each.rows],
        sentences=list(filter(None, sentences)),
        warnings=_warnings(table, site),
        has_faults=any(reason.is_fault for reason in table.rejected) or not table.graded,
    )


def _warnings(table: PredictionTable, site: Site) -> list[str]:
    warnings = []
    seen = table.count("seen_in_training", "yes")
    if seen:
        consequence = "no fair test of it"
        if site.figures and not site.is_scored_on_seen:
            consequence = "the scores leave them out"
        fitted = "trained or recalibrated" if site.card.recalibrated_from else "trained"
        warnings.append(
            f"Warning: the model was {fitted} on {seen:,} of these {site.noun}s (see seen_in_training): {consequence}."
        )
    unlike = table.count("unfamiliar", "yes")
    if unlike:
        verb = "is" if unlike == 1 else "are"
        warnings.append(
            f"Warning: {unlike:,} of these {site.noun}s {verb} unlike those it trained on (see unfamiliar). "
            "That shows another camera or kind of picture, and not which answers are wrong."
        )
    if table.rejected:
        failed = counted(len(table.rejected), "image")
        reasons = by_reason(map(str, table.rejected))
        warnings.append(f"uwfmil: {failed} could not be graded ({reasons}); see the rejected column.")
    return warnings
