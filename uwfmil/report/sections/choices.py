"""What each head chose for itself: its blocks of features, its penalty, and how much of the fellow eye to use."""

from collections.abc import Iterator, Sequence

from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.report.sections.items import Item
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable

CHOICE_COLUMNS = ["Encoders", "Colour or grey", "Depths", "Pooling over cells", "Pooling over tiles"]
NO_PAIRS = "too few pairs"


def choices_section(data: TargetResults, _: Report) -> Iterator[Item]:
    yield choices_table([arm for arm in data.contenders if arm.uses_images and not arm.is_joint])


def choices_table(arms: Sequence[ArmResults]) -> TextTable:
    """A row for each distinct choice of an arm's runs, the commonest first."""
    rows = []
    for arm in arms:
        choosing = [run for run in arm.runs if "chosen" in run.about or "fellow_share" in run.about]
        by_choice = grouped(((*_feature_cells(arm, run.about), _fellow_eye(run.about)), run) for run in choosing)
        for (*features, fellow_eye), runs in sorted(by_choice.items(), key=lambda pair: -len(pair[1])):
            if fellow_eye == "used":
                fellow_eye += f", with a share of {_range_text(_shares(runs), '.2f')}"
            penalty = _range_text([run.about["penalty"] for run in runs], ",.0f")
            rows.append([arm.label, *features, fellow_eye, penalty, f"{len(runs)} of {len(arm.runs)}"])

    caption = (
        "Chosen on training and validation patients alone. Depth 1 is the shallowest, and a cell is a place in a CNN's "
        "feature map or a ViT's patch. The fellow eye's share is its part in an eye's score, where it has one of the "
        "same visit."
    )
    if any(NO_PAIRS in row for row in rows):
        caption += (
            " Too few pairs means that under ten patients had two examples known to be the two eyes of one visit: "
            "that takes patient and eye columns and, where an eye has several images, a view column or --visit-column."
        )
    header = ["Model", *CHOICE_COLUMNS, "Fellow eye", "Penalty", "Runs"]
    return TextTable("choices", "What the heads chose", header, rows, caption, labels=len(header) - 2)


def _feature_cells(arm: ArmResults, about: Json) -> list[str]:
    if "chosen" not in about:
        return [""] * len(CHOICE_COLUMNS)
    chosen = about["chosen"]
    encoders = [arm.weights.members[int(number)].name for number in chosen["encoder"]]
    depths = [depth.removeprefix("depth ") for depth in sorted(chosen["depth"])]
    return [", ".join(values) for values in (encoders, chosen["view"], depths, chosen["cells"], chosen["tiles"])]


def _fellow_eye(about: Json) -> str:
    if "fellow_share" not in about:
        return "turned off"
    if about["fellow_share"] is None:
        return NO_PAIRS
    return "used" if any(about["fellow_share"]) else "did not help"


def _shares(runs: Sequence[RunResult]) -> list[float]:
    """Of every output."""
    return [share for run in runs for share in run.about["fellow_share"]]


def _range_text(values: Sequence[float], style: str) -> str:
    ends = dict.fromkeys(format(value, style) for value in (min(values), max(values)))
    return " to ".join(ends)
