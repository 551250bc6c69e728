"""A model's card: what a colleague must know of it, with no name, path or patient id."""

from collections.abc import Sequence

from uwfmil.cohort.splits import describe_split
from uwfmil.core.messages import interval_text, score_text
from uwfmil.heads.settings import RIDGE_IGNORES
from uwfmil.method import dotted
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.sections.clinical import clinical_tables
from uwfmil.report.sections.methods import method_text
from uwfmil.report.sections.participants import participant_tables
from uwfmil.report.tables.csv_files import summarise
from uwfmil.report.tables.text_table import TextTable, markdown_text

LIMITS = [
    "It is research software's output, and not a medical device.",
    "Its scores are from cross-validation within one cohort. Expect lower ones at another site or on another device, "
    "and lower ones still if its encoder or settings were chosen by their scores on this cohort.",
    "Its probabilities, PPV and NPV hold at this cohort's prevalence.",
    "It gives every image one of its own labels, whatever disease the image shows.",
    "The `unfamiliar` column marks images that are far from those it trained on. No mark does not prove a likeness.",
]


def describe_model(data: TargetResults, fitting: str, limits: Sequence[str], code: str) -> str:
    """In Markdown. `fitting` says how the final head was fitted, and `limits` are this model's own."""
    (arm,), target = data.arms, data.cohort.target
    rows = [summarise(data, arm, metric) for metric in data.metrics]
    scores = [[target.title(r["metric"]), score_text(r["mean"]), interval_text(r["low"], r["high"])] for r in rows]
    unused = [f"head.{name}" for name in RIDGE_IGNORES] if arm.method.head.is_ridge else []
    settings = [[name, str(value).lower()] for name, value in dotted(arm.method).items() if name not in unused]
    flow, _, cohort, _ = participant_tables(data)
    parts = [
        f"# Model card\n\nMade by uwfmil {code}.",
        f"## Cohort\n\n{markdown_text(data.cohort.describe(data.audit.usable))}.",
        *(grid.markdown() for grid in (flow, cohort) if grid.rows),
        f"## Encoder and method\n\n{markdown_text(method_text(data, [arm], fitting))}",
        f"## Expected scores\n\nFrom {describe_split(data.cohort)}. Each fold's head had fewer images than this one.",
        TextTable("", "", ["Score", "Value", "95% interval"], scores).markdown(),
        *(f"{grid.markdown()}\n{grid.caption}" for grid in list(clinical_tables(data, [arm]))[:1] if grid.rows),
        "## Limits\n\n" + "\n".join(f"- {line}" for line in (*map(markdown_text, limits), *LIMITS)),
        "## Settings\n\n" + TextTable("", "", ["Setting", "Value"], settings, labels=2).markdown(),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
