"""The clinical figures as the report shows them."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from uwfmil.core.files import Json
from uwfmil.core.messages import interval_text, score_text
from uwfmil.report.drawing.style import colour, panels, short
from uwfmil.report.results.clinical import ALL, CURVE, clinical_rows, decision_curves
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.operating import aim_of
from uwfmil.report.tables.text_table import TextTable

ACCURACY = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
CALIBRATION = {"brier": "Brier score", "calibration_slope": "Slope", "calibration_intercept": "Intercept"}


def clinical_tables(data: TargetResults, arms: Sequence[ArmResults]) -> Iterator[TextTable]:
    found = _by_line(data, arms)
    whole = {key: cells for key, cells in found.items() if key[3] == ALL}
    notes = dict.fromkeys(
        f"by {row['level']}, {row['note']}" for cells in whole.values() if (row := cells["ppv"])["note"]
    )
    aim = aim_of(data)
    caption = (
        f"At thresholds set on validation for a {aim[0]} of {aim[1]:g}, at each level."
        if aim
        else "At the default threshold, which each run fixed without its test images."
    )
    caption += f" An eye or a patient counts as its worst image. The 95% intervals are over {data.unit}."
    caption += " Those of a figure of 0 or 1 are Clopper and Pearson's, which are wider."
    caption += "".join(f" Note: {note}." for note in list(notes)[:3])
    yield _grid("clinical", "Sensitivity and specificity", whole, ACCURACY, caption)
    images = {key: cells for key, cells in found.items() if key[2] == "image"}
    parts = {key: cells for key, cells in images.items() if key[3] != ALL}
    yield _grid("clinical-subgroups", "By subgroup", parts, ACCURACY, "By image. clinical.csv has the other levels.")
    caption = (
        "By image. A slope under 1 means that the probabilities are too extreme, and an intercept under 0 that they "
        "are too high. The slope is undefined where the classes are wholly apart."
    )
    yield _grid("calibration", "Calibration", {k: v for k, v in images.items() if k[3] == ALL}, CALIBRATION, caption)


Lines = dict[tuple[str, str, str, str], dict[str, Json]]  # by arm, question, level and group, and then by metric


def _by_line(data: TargetResults, arms: Sequence[ArmResults]) -> Lines:
    labels, lines = {tuple(arm.keys.values()): arm.label for arm in arms}, Lines()
    for row in clinical_rows(data):
        if label := labels.get((row["encoder"], row["variant"], row["label_fraction"])):
            lines.setdefault((label, row["question"], row["level"], row["group"]), {})[row["metric"]] = row
    return lines


def _grid(name: str, title: str, lines: Lines, metrics: dict[str, str], caption: str) -> TextTable:
    rows = []
    for (label, question, level, group), cells in lines.items():
        counts = f"{cells['ppv']['positives']:,} of {cells['ppv']['cases']:,}"
        rows.append([label, question, level if group == ALL else group, counts, *(_cell(cells[m]) for m in metrics)])
    return TextTable(
        name, title, ["Encoder", "Positive", "By", "Positives", *metrics.values()], rows, caption, labels=3
    )


def _cell(row: Json) -> str:
    interval = interval_text(row["low"], row["high"])
    return f"{score_text(row['value'])} ({interval})" if interval else score_text(row["value"])


def decision_figure(data: TargetResults, arms: list[ArmResults]) -> Figure:
    curves = [decision_curves(data, arm) for arm in arms]
    questions = list(curves[0])[:9]
    figure, all_axes = panels(len(questions), size=(6, 3.8) if len(questions) == 1 else (3.3, 3.0))
    for axes, question in zip(all_axes, questions, strict=True):
        everyone = curves[0][question][1]
        lines = [axes.plot(CURVE, each[question][0], color=colour(n))[0] for n, each in enumerate(curves)]
        lines += [*axes.plot(CURVE, everyone, "--", color="#777777"), axes.axhline(0, color="#777777", linestyle=":")]
        top = max(everyone[0], 0.01)
        axes.set(title=short(question), xlabel="threshold probability", ylabel="net benefit", xlim=(0, 1))
        axes.set_ylim(-0.25 * top, 1.1 * top)
    names = [*(short(arm.label, 44) for arm in arms), "act on all", "act on none"]
    figure.legend(lines, names, loc="outside upper center", ncols=2 if len(questions) == 1 else 3)
    return figure
