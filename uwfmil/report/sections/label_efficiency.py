"""The score against the share of labels, which is how foundation models are judged."""

from matplotlib.figure import Figure

from uwfmil.core.messages import mean_text, metric_title, share_text
from uwfmil.report.drawing.style import colour, panels, short
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.tables.csv_files import summarise
from uwfmil.report.tables.text_table import TextTable


def _curve(data: TargetResults, arm: ArmResults) -> list[ArmResults]:
    same = [each for each in data.every_arm if (each.encoder, each.variant) == (arm.encoder, arm.variant)]
    return sorted(same, key=lambda each: each.fraction)


def _shares(data: TargetResults) -> list[str]:
    return [share_text(fraction) for fraction in data.fractions]


def fraction_table(data: TargetResults) -> TextTable:
    rows = []
    for arm in data.contenders:
        found = (summarise(data, each, data.primary) for each in _curve(data, arm))
        rows.append([arm.label, *(mean_text(row["mean"], row["std"], row["n"], row["planned"]) for row in found)])
    sizes = (sum(map(len, data.fitted_rows(data.finished[0].runs[0].seed, 0, each))) for each in data.fractions)
    rows.append(["Labelled images in the first run", *(f"{size:,}" for size in sizes)])
    caption = f"{metric_title(data.primary)} on the same test images."
    return TextTable("label-fractions", "With fewer labels", ["Encoder", *_shares(data)], rows, caption)


def fraction_figure(data: TargetResults, arms: list[ArmResults]) -> Figure:
    figure, (axes,) = panels(1, size=(7.5, 4.2))
    lines = []
    for index, arm in enumerate(arms):
        rows = [summarise(data, each, data.primary) for each in _curve(data, arm)]
        mean, low, high = ([row[name] for row in rows] for name in ("mean", "low", "high"))
        lines += axes.plot(data.fractions, mean, "o-", color=colour(index))
        axes.fill_between(data.fractions, low, high, color=colour(index), alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="share of the labelled patients", ylabel=metric_title(data.primary))
    axes.set_xticks(data.fractions, _shares(data))
    axes.minorticks_off()
    figure.legend(lines, [short(arm.label, 44) for arm in arms], loc="outside upper center", ncols=2)
    return figure
