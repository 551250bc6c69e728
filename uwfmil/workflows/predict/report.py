"""The folder that `predict --report` writes."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.errors import InputError
from uwfmil.core.keys import hash_file
from uwfmil.core.ownership import OwnFiles
from uwfmil.report.results.site import Site

PAGE = "report.html"
STEM = "validation"  # of its tables' and figures' names
MARK = b'<meta name="generator" content="uwfmil predict">'


class ReportFiles:
    """A page, with its tables and figures as files. Making one checks that they may be written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.own = OwnFiles(folder, flag="--report")
        self.own.require_replaceable([PAGE, f"tables/{STEM}", f"figures/{STEM}", *_parts_in(folder)])
        # A sweep records its own report.html too.
        if self.own.owns(PAGE) and MARK not in (folder / PAGE).read_bytes():
            raise InputError(f"{folder / PAGE} is a sweep's report, and would be replaced; choose another --report.")

    def write(self, site: Site, models: Sequence[Path]) -> Path:
        from uwfmil.report.page.site import write_site_report

        make_picture_folder(self.folder / "figures")
        with self.own.writing() as drafts:
            write_site_report(site, [hash_file(model) for model in models], drafts / PAGE, STEM)
            written = _parts_in(drafts)
        # What an earlier page had must not be left beside this one, and least of all its pictures.
        for name in _parts_in(self.folder) - written:
            if self.own.owns(name):
                (self.folder / name).unlink()
        return self.folder / PAGE


def _parts_in(folder: Path) -> set[str]:
    paths = [path for part in ("tables", "figures") for path in (folder / part).glob(f"{STEM}-*")]
    return {path.relative_to(folder).as_posix() for path in paths}
