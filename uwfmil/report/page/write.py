"""Assembles report.html, and writes each of its tables and figures as files too."""

import base64
import io
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import write_bytes, write_text
from uwfmil.core.keys import distinct_file_names
from uwfmil.core.messages import say
from uwfmil.report.drawing.style import STYLE
from uwfmil.report.results.attention import write_tile_values
from uwfmil.report.results.collected import SweepResults, TargetResults
from uwfmil.report.sections.contents import SECTIONS, Section
from uwfmil.report.sections.items import Flag, Illustration, Item
from uwfmil.report.sections.methods import methods_paragraphs
from uwfmil.report.sections.provenance import provenance
from uwfmil.report.sections.scores import headline
from uwfmil.report.tables.text_table import TextTable

CSS_PIXELS_AN_INCH = 96


class DrawnFigure(NamedTuple):
    """An illustration as the page holds it: a PNG, or the reason why there is none."""

    title: str
    caption: str
    png: str = ""  # in base64
    width: int = 0
    fault: str = ""


@dataclass
class Chapter:
    """The part of the page that is about one target of one data set."""

    data: TargetResults
    headline: list[str]
    methods: list[str]
    flags: list[str] = field(default_factory=list)
    sections: dict[Section, list[TextTable | DrawnFigure]] = field(default_factory=dict)


def write_report(collected: SweepResults, out: Path) -> Path:
    for folder in ("tables", "figures", "attention"):
        make_picture_folder(out / folder)
    stems = distinct_file_names(data.name for data in collected.datasets)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        chapters = [_write_chapter(data, collected, out, stems[data.name]) for data in collected.datasets]
    closing = provenance(collected)
    for table in closing:
        table.write(out / "tables", table.name)

    title = collected.settings.title
    page = template("page.html").render(title=title, collected=collected, chapters=chapters, closing=closing)
    write_text(out / "report.html", page)
    return out / "report.html"


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("uwfmil.report.page", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name)


def _write_chapter(data: TargetResults, collected: SweepResults, out: Path, stem: str) -> Chapter:
    """Writes its files, whose names start with `stem`, and returns what the page shows of it."""
    say(f"Report on {data.name}: working out its tables.")
    chapter = Chapter(data, headline(data), methods_paragraphs(data, collected.code))
    for section, items in _contents(data, collected).items():
        say(f"Report on {data.name}: {section.title.lower().rstrip('?')}.")
        shown: list[TextTable | DrawnFigure] = []
        for item in items:
            if isinstance(item, Flag):
                chapter.flags.append(item.text)
            elif isinstance(item, Illustration):
                shown.append(write_figure(item, out / "figures", f"{stem}-{item.name}"))
            else:
                item.write(out / "tables", f"{stem}-{item.name}")
                shown.append(item)
        if shown:
            chapter.sections[section] = shown
    _write_raw_values(data, out / "attention", stem)
    write_text(out / "tables" / f"{stem}-methods.txt", "\n\n".join(chapter.methods) + "\n")
    return chapter


def _contents(data: TargetResults, collected: SweepResults) -> dict[Section, list[Item]]:
    """The sections that have anything to show. No figure is drawn yet, so UMAP can run beside all the others."""
    contents = {}
    for section in SECTIONS:
        if section.needs_runs and not data.finished:
            continue
        items = [item for item in section.items(data, collected.settings) if not _is_empty_table(item)]
        if items:
            contents[section] = items
    return contents


def _is_empty_table(item: Item) -> bool:
    return isinstance(item, TextTable) and not item.rows


def _write_raw_values(data: TargetResults, folder: Path, stem: str) -> None:
    arms = [arm for arm in data.arms if arm.shows]
    names = [f"{arm.encoder}-{arm.variant}" for arm in arms]
    if len(set(names)) < len(names):  # as with the encoder a-b of variant c, and the encoder a of variant b-c
        names = [arm.label for arm in arms]
    file_names = distinct_file_names(names)
    for arm, name in zip(arms, names, strict=True):
        write_tile_values(data, arm, folder / f"{stem}-{file_names[name]}.csv")


def write_figure(illustration: Illustration, folder: Path, stem: str) -> DrawnFigure:
    files = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    try:
        figure = illustration.draw()
        for suffix, buffer in files.items():
            figure.savefig(buffer, format=suffix, dpi=150)
            figure.set_layout_engine(None)  # laying it out is slow, and once is enough
    except Exception as error:  # one figure must not cost the report
        fault = _fault(error)
        say(f"{illustration.title} was not drawn. {fault}")
        return DrawnFigure(illustration.title, illustration.caption, fault=fault)
    for suffix, buffer in files.items():
        write_bytes(folder / f"{stem}.{suffix}", buffer.getvalue())
    png = base64.b64encode(files["png"].getvalue()).decode()
    return DrawnFigure(illustration.title, illustration.caption, png, round(CSS_PIXELS_AN_INCH * figure.get_figwidth()))


def _fault(error: Exception) -> str:
    if isinstance(error, InputError | WorkError):
        return str(error)
    if isinstance(error, OSError):  # its own message would quote the file's name, which can identify a patient
        return f"A file that it needs could not be read ({error.strerror})."
    return f"Drawing it raised {type(error).__name__}: {str(error)[:200]}"
