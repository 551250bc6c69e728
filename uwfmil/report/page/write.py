"""Assembles report.html, and writes each of its tables and figures as files too."""

import base64
import io
import warnings
from collections import Counter
from pathlib import Path

import jinja2
import matplotlib

from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, file_name, write_bytes, write_text
from uwfmil.core.keys import key_of
from uwfmil.core.messages import interval_text, metric_title, say
from uwfmil.report.drawing.style import STYLE
from uwfmil.report.results.attention import write_weights
from uwfmil.report.results.collected import SweepResults, TargetResults
from uwfmil.report.results.comparisons import compare, in_words
from uwfmil.report.sections.contents import SECTIONS, Illustration, Section
from uwfmil.report.sections.methods import methods_paragraphs, provenance
from uwfmil.report.sections.shortcuts import Flag
from uwfmil.report.tables.csv_files import summarise, summarise_baseline
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.metrics import merit


def write_report(collected: SweepResults, out: Path) -> Path:
    for folder in ("tables", "figures", "attention"):
        make_picture_folder(out / folder)
    stems = _distinct([data.name for data in collected.datasets])
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        chapters = [_chapter(data, collected, out, stem) for data, stem in zip(collected.datasets, stems, strict=True)]
    for grid in (closing := provenance(collected)):
        grid.write(out / "tables", grid.name)
    loader = jinja2.PackageLoader("uwfmil.report.page", "")
    page = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(
        "page.html"
    )
    write_text(out / "report.html", page.render(collected=collected, chapters=chapters, closing=closing))
    return out / "report.html"


def _chapter(data: TargetResults, collected: SweepResults, out: Path, stem: str) -> Json:
    shown: dict[Section, list[TextTable | Illustration]] = {}
    flags = []
    sections = [section for section in SECTIONS if data.finished or not section.needs_runs]
    for number, section in enumerate(sections, 1):
        say(f"Report on {data.name}, {number} of {len(sections)}: {section.title.lower()}.")
        for item in section.items(data, collected.settings):
            if isinstance(item, Flag):
                flags.append(item.text)
            elif isinstance(item, Illustration):
                _render(item, out / "figures", f"{stem}-{item.name}")
                shown.setdefault(section, []).append(item)
            elif item.rows:
                item.write(out / "tables", f"{stem}-{item.name}")
                shown.setdefault(section, []).append(item)
    attending = [arm for arm in data.arms if arm.shows]
    for arm, name in zip(attending, _distinct([f"{arm.encoder}-{arm.variant}" for arm in attending]), strict=True):
        write_weights(data, arm, out / "attention" / f"{stem}-{name}.csv")
    methods = methods_paragraphs(data, collected.code)
    write_text(out / "tables" / f"{stem}-methods.txt", "\n\n".join(methods) + "\n")
    return {"data": data, "headline": _headline(data), "flags": flags, "sections": shown, "methods": methods}


def _distinct(names: list[str]) -> list[str]:
    plain = [file_name(name) for name in names]
    counts = Counter(stem.casefold() for stem in plain)  # as some file systems compare them
    return [
        stem if counts[stem.casefold()] == 1 else f"{stem}-{key_of(name)[:6]}"
        for name, stem in zip(names, plain, strict=True)
    ]


def _headline(data: TargetResults) -> list[str]:
    scored = [(row, arm) for arm in data.contenders if (row := summarise(data, arm, data.primary))["n"]]
    if not scored:
        return ["No run has a score yet."]
    scored.sort(key=lambda pair: -merit(data.primary) * pair[0]["mean"])
    row, best = scored[0]
    interval = interval_text(row["low"], row["high"])
    metric, end = metric_title(data.primary), "highest" if merit(data.primary) > 0 else "lowest"
    lead = f"has the {end} mean {metric}," if len(scored) > 1 else f"has a mean {metric} of"
    lines = [f"{best.label} {lead} {row['mean']:.3f}" + (f" (95% interval {interval})." if interval else ".")]
    if data.baselines:
        lines.append(f"Predicting the training mean gives {summarise_baseline(data, data.primary)['mean']:.3f}.")
    top = {arm.label for arm in [arm for _, arm in scored if arm.is_base][:2]}
    return lines + [in_words(row) for row in compare(data) if {row["a"], row["b"]} == top]


def _render(picture: Illustration, folder: Path, stem: str) -> None:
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
    picture.source = base64.b64encode(files["png"].getvalue()).decode()
    picture.width = round(96 * figure.get_figwidth())


def _fault(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"A file that it needs could not be read ({error.strerror})."
    return f"Drawing it raised {type(error).__name__}: {str(error)[:200]}"
