"""Assembles report.html, and writes each of its tables and figures as files too."""

from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.files import write_text
from uwfmil.core.keys import distinct_file_names
from uwfmil.core.messages import say
from uwfmil.report.page.figures import FigureWriter, Shown, Started, finished, writing_figures
from uwfmil.report.results.attention import write_tile_values
from uwfmil.report.results.collected import SweepResults, TargetResults
from uwfmil.report.sections.contents import SECTIONS, Section
from uwfmil.report.sections.items import Flag, Illustration, Item
from uwfmil.report.sections.methods import methods_paragraphs
from uwfmil.report.sections.provenance import provenance
from uwfmil.report.sections.scores import headline
from uwfmil.report.tables.text_table import TextTable


@dataclass
class Chapter:
    """The part of the page that is about one target of one data set."""

    data: TargetResults
    headline: list[str]
    methods: list[str]
    flags: list[str] = field(default_factory=list)
    sections: dict[Section, list[Shown]] = field(default_factory=dict)


def write_report(collected: SweepResults, out: Path) -> Path:
    for folder in ("tables", "figures", "attention"):
        make_picture_folder(out / folder)
    stems = distinct_file_names(data.name for data in collected.datasets)
    with writing_figures(out / "figures") as figures:
        chapters = [_write_chapter(data, collected, out, stems[data.name], figures) for data in collected.datasets]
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


def _write_chapter(
    data: TargetResults, collected: SweepResults, out: Path, stem: str, figures: FigureWriter
) -> Chapter:
    """Writes its files, whose names start with `stem`, and returns what the page shows of it."""
    say(f"Report on {data.name}: working out its tables.")
    chapter = Chapter(data, headline(data), methods_paragraphs(data, collected.code))
    started: dict[Section, list[Started]] = {}
    for section, items in _contents(data, collected).items():
        say(f"Report on {data.name}: {section.title.lower().rstrip('?')}.")
        for item in items:
            if isinstance(item, Flag):
                chapter.flags.append(item.text)
            elif isinstance(item, Illustration):
                started.setdefault(section, []).append(figures.start(item, f"{stem}-{item.name}"))
            else:
                item.write(out / "tables", f"{stem}-{item.name}")
                started.setdefault(section, []).append(item)
    _write_raw_values(data, out / "attention", stem)
    write_text(out / "tables" / f"{stem}-methods.txt", "\n\n".join(chapter.methods) + "\n")
    chapter.sections = {section: finished(items) for section, items in started.items()}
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
