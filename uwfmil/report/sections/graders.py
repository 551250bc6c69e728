"""The section that sets each model beside other readers."""

from collections.abc import Iterator, Sequence

from uwfmil.core.files import Json
from uwfmil.core.messages import estimate_text, metric_title, score_text
from uwfmil.report.results.clinical import finest_level
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.graders import grader_comparisons
from uwfmil.report.sections.items import Item
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable

# The others are in grader-comparisons.csv.
SHOWN = ("qwk", "accuracy", "mae", "sensitivity", "specificity")


def graders_section(data: TargetResults, _: Report) -> Iterator[Item]:
    yield comparison_table(data, grader_comparisons(data))


def comparison_table(data: TargetResults, comparisons: Sequence[Json]) -> TextTable:
    level = finest_level(data)
    rows = []
    for row in comparisons:
        if row["level"] != level or row["metric"] not in (data.primary, *SHOWN):
            continue
        figure = " for ".join(filter(None, (metric_title(row["metric"]), row["question"])))
        values = [score_text(row["model_value"]), score_text(row["grader_value"])]
        difference = estimate_text(row["difference"], row["low"], row["high"])
        rows.append([row["model"], row["grader"], figure, f"{row['cases']:,}", *values, difference])
    header = ["Encoder", "Grader", "Figure", "Read by both", "The model's", "The grader's", "Model − grader"]
    caption = (
        f"By {level}, on the test examples that both read, with paired 95% intervals over {data.unit}. They are for "
        "these graders, and not for graders at large. One that includes 0 does not show that the two are equal. "
        "A grader whose readings helped to make the reference is flattered."
    )
    return TextTable("graders", "Paired differences", header, rows, caption, labels=3)
