"""The tables and the report at the top of a sweep's folder, where the user may keep files too."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cohort.folders import OUTPUT_MARK
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.ownership import OwnFiles
from uwfmil.migrations import sweep_folder as released
from uwfmil.report.results.collected import SweepResults
from uwfmil.report.tables.csv_files import TABLE_FILES, write_results

REPORT = "report.html"
EARLIER = "earlier"  # the folder of what has been set aside
REPORT_FOLDERS = ("tables", "figures", "attention")


class PublishedFiles:
    """A sweep's tables and report. It writes, moves and deletes those, and never a file that is someone else's."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.own = OwnFiles(out, recognise=self._is_from_a_release)

    def require_replaceable(self, *, with_report: bool) -> None:
        names = list(TABLE_FILES)
        if with_report:
            names.append(REPORT)
            names += [f"{folder}/{OUTPUT_MARK}" for folder in REPORT_FOLDERS]  # each folder must not be a file
            names += [name for name in self._in_report_folders() if self.own.has_record(name)]
        self.own.require_replaceable(names)

    def write_tables(self, results: SweepResults) -> list[Path]:
        with self.own.writing() as drafts:
            written = write_results(results, drafts)
        return [self.out / path.relative_to(drafts) for path in written]

    def write_report(self, results: SweepResults) -> Path:
        from uwfmil.report.page.write import write_report

        with self.own.writing() as drafts:
            write_report(results, drafts)
            for folder in REPORT_FOLDERS:
                # The mark hides a folder from the search for images, so one that the user made must not get it.
                if (self.out / folder).exists() and not (self.out / folder / OUTPUT_MARK).exists():
                    (drafts / folder / OUTPUT_MARK).unlink(missing_ok=True)
            for name in self._report_files():
                # A part of the last report that this one does not have.
                if self.own.has_record(name) and not (drafts / name).exists():
                    (self.out / name).unlink(missing_ok=True)
        return self.out / REPORT

    def remove_report(self) -> None:
        """A file with no record is taken for a release's by its name alone, so it is set aside and not deleted."""
        names = self._report_files()
        unrecorded = [name for name in names if not self.own.has_record(name)]
        if unrecorded:
            hashes = [hash_file(self.out / name) for name in unrecorded]
            self._move(unrecorded, self.out / EARLIER / f"report-{key_of(hashes)[:8]}")
        for name in names:
            (self.out / name).unlink(missing_ok=True)
        self._remove_empty_folders()

    def move_to(self, folder: Path) -> None:
        tables = [name for name in TABLE_FILES if self.own.owns(name)]
        self._move([*self._report_files(), *tables], folder)
        self._remove_empty_folders()

    def _move(self, names: list[str], folder: Path) -> None:
        for name in names:
            destination = folder / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            (self.out / name).rename(destination)
        (folder / OUTPUT_MARK).touch()

    def _report_files(self) -> list[str]:
        return [name for name in (REPORT, *self._in_report_folders()) if self.own.owns(name)]

    def _in_report_folders(self) -> list[str]:
        names = []
        for folder in REPORT_FOLDERS:
            names += [f"{folder}/{path.name}" for path in (self.out / folder).glob("*") if path.name != OUTPUT_MARK]
        return names

    def _remove_empty_folders(self) -> None:
        for name in REPORT_FOLDERS:
            folder = self.out / name
            if list(folder.glob("*")) == [folder / OUTPUT_MARK]:
                (folder / OUTPUT_MARK).unlink()
                with suppress(OSError):
                    folder.rmdir()

    def _is_from_a_release(self, path: Path) -> bool:
        if not Ledger(self.out / STATE).exists():
            return False
        if path.parent == self.out:
            return released.is_released_table(path) or released.is_released_report(path)
        mark = f"{path.parent.name}/{OUTPUT_MARK}"
        is_released_folder = (self.out / mark).exists() and not self.own.has_record(mark)
        if not is_released_folder and not self._has_released_report:
            return False
        return released.is_released_report_part(path, self._released_stems)

    @cached_property
    def _has_released_report(self) -> bool:
        return not self.own.has_record(REPORT) and released.is_released_report(self.out / REPORT)

    @cached_property
    def _released_stems(self) -> set[str]:
        return released.released_report_stems(self.out)
