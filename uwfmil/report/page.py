"""Assembles report.html, and writes each of its tables and figures as files too."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, file_name, write_bytes, write_text
from uwfmil.core.keys import key_of
from uwfmil.core.messages import metric_title, say
from uwfmil.report import plots, tables
from uwfmil.report.attention import write_weights
from uwfmil.report.collected import Arm, Collected, Data
from uwfmil.report.comparisons import compare, in_words
from uwfmil.report.grid import Grid
from uwfmil.report.heatmaps import heatmap_grid
from uwfmil.report.methods import methods_paragraph, provenance
from uwfmil.report.results import summarise
from uwfmil.report.shortcuts import audit_shortcuts
from uwfmil.report.style import STYLE

MOST_PANELS = 8


@dataclass
class Picture:
    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    source: str = ""
    width: int = 0
    fault: str = ""


def write_report(collected: Collected, out: Path) -> Path:
    for folder in ("tables", "figures", "attention"):
        make_picture_folder(out / folder)
    stems = _distinct([data.name for data in collected.datasets])
    sections = [_section(data, collected, out, stem) for data, stem in zip(collected.datasets, stems, strict=True)]
    closing = provenance(collected)
    for grid in closing:
        grid.write(out / "tables", grid.name)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        for section, stem in zip(sections, stems, strict=True):
            for picture in (item for items in section["parts"].values() for item in items if isinstance(item, Picture)):
                _render(picture, out / "figures", f"{stem}-{picture.name}")
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("uwfmil.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    html = pages.get_template("page.html").render(collected=collected, sections=sections, closing=closing)
    write_text(out / "report.html", html)
    return out / "report.html"


def _distinct(names: list[str]) -> list[str]:
    plain = [file_name(name) for name in names]
    return [
        stem if plain.count(stem) == 1 else f"{stem}-{key_of(name)[:6]}"
        for name, stem in zip(names, plain, strict=True)
    ]


def _section(data: Data, collected: Collected, out: Path, stem: str) -> Json:
    parts: dict[str, list[Grid | Picture]] = {"Scores": [*tables.score_tables(data)]}
    flags: list[str] = []
    if data.finished:
        audit = audit_shortcuts(data)
        flags = audit.flags
        parts["Scores"] += [_score_picture(data), tables.comparison_table(data)]
        parts |= {
            "Errors and training": [*_diagnostics(data)],
            "Attention": [*_attention(data, collected.settings.images)],
        }
        parts["Shortcut audit"] = [*audit.tables]
    parts["Data"] = [*tables.count_tables(data)]
    parts = {
        title: kept
        for title, items in parts.items()
        if (kept := [i for i in items if isinstance(i, Picture) or i.rows])
    }
    for grid in (item for items in parts.values() for item in items if isinstance(item, Grid)):
        grid.write(out / "tables", f"{stem}-{grid.name}")
    attending = [arm for arm in data.arms if arm.has_attention]
    for arm, name in zip(attending, _distinct([f"{arm.encoder}-{arm.variant}" for arm in attending]), strict=True):
        write_weights(data, arm, out / "attention" / f"{stem}-{name}.csv")
    return {
        "data": data,
        "headline": _headline(data),
        "flags": flags,
        "notes": [*data.cohort.notes, *data.audit.notes],
        "parts": parts,
        "methods": methods_paragraph(data, collected.code),
    }


def _headline(data: Data) -> list[str]:
    scored = [(row, arm) for arm in data.finished if (row := summarise(data, arm, data.primary))["n"]]
    if not scored:
        return ["No run has a score yet."]
    scored.sort(key=lambda pair: -pair[0]["mean"])
    row, best = scored[0]
    interval = tables.interval_text(row["low"], row["high"])
    lead = "has the highest mean {}," if len(scored) > 1 else "has a mean {} of"
    lines = [
        f"{best.label} {lead.format(metric_title(data.primary))} {row['mean']:.3f}"
        + (f" (95% interval {interval})." if interval else ".")
    ]
    top = {arm.label for arm in [arm for _, arm in scored if arm.is_base][:2]}
    return lines + [in_words(row) for row in compare(data) if {row["a"], row["b"]} == top]


def _featured(arms: list[Arm]) -> tuple[list[Arm], str]:
    chosen = sorted(arms, key=lambda arm: not arm.is_base)[:MOST_PANELS]
    return chosen, f" The first {MOST_PANELS} of {len(arms)} are shown." * (len(arms) > MOST_PANELS)


def _score_picture(data: Data) -> Picture:
    caption = f"The dot is the mean, the bar its 95% interval over test {data.unit}, and each grey tick one run."
    return Picture("scores", f"{metric_title(data.primary)} with intervals", caption, lambda: plots.scores(data))


def _diagnostics(data: Data) -> list[Picture]:
    arms, more = _featured(data.finished)
    pictures = [
        Picture(
            "confusion",
            "Confusion matrices",
            f"Shares of each true class, over all runs.{more}",
            lambda: plots.confusions(data, arms),
        ),
        Picture(
            "curves",
            "ROC, precision-recall and calibration",
            "Each class against the rest. Curves are means over runs; "
            f"calibration pools them, in bins of equal count.{more}",
            lambda: plots.curves(data, arms),
        ),
        Picture(
            "umap",
            "Bag vectors (UMAP)",
            "The test images of one run each, since different heads' vectors are not one space. "
            f"A large test set is thinned evenly.{more}",
            lambda: plots.bag_space(data, arms),
        ),
    ]
    trained, more = _featured([arm for arm in data.finished if arm.runs[0].about["history"]])
    caption = f"A line a run. The dot is the epoch that was tested.{more}"
    return pictures + [Picture("learning", "Learning curves", caption, lambda: plots.learning(data, trained))] * bool(
        trained
    )


def _attention(data: Data, with_images: bool) -> list[Picture]:
    arms, more = _featured([arm for arm in data.arms if arm.has_attention])
    if not arms:
        return []
    heatmaps = [
        Picture(
            "attention-min-max",
            "Attention, scaled within each image",
            "The paper's view, on each class's first test images. "
            f"It shows a peak even where attention is nearly uniform.{more}",
            lambda: heatmap_grid(data, arms, "min-max"),
        ),
        Picture(
            "attention-fixed",
            "Attention, on a fixed scale",
            "The same weights as multiples of a uniform share. "
            "Overlapping tiles are averaged, and untinted margins are in no tile.",
            lambda: heatmap_grid(data, arms, "fixed"),
        ),
    ]
    caption = "From the raw weights of every test image: median, quartiles, and 5th to 95th percentile."
    return heatmaps * with_images + [
        Picture("attention-spread", "How concentrated attention is", caption, lambda: plots.attention_spread(arms))
    ]


def _render(picture: Picture, folder: Path, stem: str) -> None:
    try:
        figure, files = picture.draw(), {"png": io.BytesIO(), "pdf": io.BytesIO()}
        for kind, buffer in files.items():
            figure.savefig(buffer, format=kind, dpi=150)
    except Exception as error:  # one figure must not cost the report
        # Only our own messages are shown: another's could quote a file's name.
        picture.fault = str(error) if isinstance(error, InputError) else _fault(error)
        say(f"{picture.title} was not drawn. {picture.fault}")
        return
    for kind, buffer in files.items():
        write_bytes(folder / f"{stem}.{kind}", buffer.getvalue())
    picture.source, picture.width = (
        base64.b64encode(files["png"].getvalue()).decode(),
        round(96 * figure.get_figwidth()),
    )


def _fault(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"A file that it needs could not be read ({error.strerror})."
    return f"Drawing it raised {type(error).__name__}: {str(error)[:200]}"
