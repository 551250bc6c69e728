"""Writes into a user's folder without ever replacing or deleting a file that uwfmil did not write."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from uwfmil.core.errors import InputError
from uwfmil.core.files import naming_full_folder, read_json_if_there, require_possible_folder, write_json
from uwfmil.core.keys import hash_file, key_of

RECORDS = ".uwfmil-written"  # a hidden folder, with the hash of each file that was written beside it


class OwnFiles:
    """The files in one folder that uwfmil wrote, and that nobody has changed since.

    Call `require_replaceable` before the work starts, and write inside `writing`. Names are relative to the folder.
    `recognise` judges a file that has no record, such as one that an earlier release wrote, by its content.
    """

    def __init__(self, folder: Path, recognise: Callable[[Path], bool] | None = None, flag: str = "--out") -> None:
        self.folder = folder
        self.recognise = recognise
        self.flag = flag

    @cached_property
    def _recorded(self) -> dict[str, set[str]]:
        """The hashes that have been written under each name's key."""
        hashes: dict[str, set[str]] = {}
        for files in self._records().values():
            for name_key, sha256 in files.items():
                hashes.setdefault(name_key, set()).add(sha256)
        return hashes

    def has_record(self, name: str) -> bool:
        """Whether uwfmil ever wrote a file of this name here."""
        return key_of(name) in self._recorded

    def owns(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_file():
            return False
        if self.has_record(name):
            return hash_file(path) in self._recorded[key_of(name)]
        return self.recognise is not None and self.recognise(path)

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raises unless each name is free, an empty file, or a file of our own."""
        for name in names:
            path = self.folder / name
            if not os.path.lexists(path):
                require_possible_folder(path.parent, self.flag)
                continue
            is_empty = path.is_file() and path.stat().st_size == 0
            if is_empty or self.owns(name):
                continue
            reason = "was not written by this command"
            if self.has_record(name):
                reason = "has been changed since uwfmil wrote it"
            raise InputError(f"{path} {reason}, and would be replaced; move it, or choose another {self.flag}.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty folder. When the block ends well, its files move to the same names in the real one."""
        drafts = self.folder / RECORDS / f"{secrets.token_hex(6)}.part"
        try:
            with naming_full_folder(self.folder):
                self._make_records_folder()
                drafts.mkdir(parents=True)
                yield drafts
                self._publish(drafts)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
            with suppress(OSError):
                drafts.parent.rmdir()  # if nothing has ever been published here

    def _make_records_folder(self) -> None:
        """With its parent's rights, so that whoever may write beside it can keep their records too."""
        records = self.folder / RECORDS
        records.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # it is someone else's, or the file system has no such rights
            shutil.copymode(self.folder, records)
            os.chown(records, -1, self.folder.stat().st_gid)

    def _publish(self, drafts: Path) -> None:
        paths = sorted(path for path in drafts.rglob("*") if path.is_file())
        files = {path.relative_to(drafts).as_posix(): hash_file(path) for path in paths}
        self._forget_records()  # the work may have taken hours
        self.require_replaceable(files)

        # The record comes first, so that a kill cannot leave a file of ours that looks like someone else's.
        # It holds keys in place of names, which can be patients'.
        earlier = self._records()
        hashes = {key_of(name): sha256 for name, sha256 in files.items()}
        record = self.folder / RECORDS / f"{key_of(hashes, os.getuid())}.json"
        write_json(record, {"files": hashes})
        for name in files:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (drafts / name).replace(self.folder / name)

        for path, earlier_hashes in earlier.items():
            if path != record and earlier_hashes.keys() <= hashes.keys():
                with suppress(FileNotFoundError, PermissionError):
                    path.unlink()
        self._forget_records()

    def _records(self) -> dict[Path, dict[str, str]]:
        """A file for each publication, so that two commands can write into one folder at once."""
        paths = [path for path in (self.folder / RECORDS).glob("*.json") if os.access(path, os.R_OK)]
        return {path: read_json_if_there(path).get("files", {}) for path in paths}

    def _forget_records(self) -> None:
        vars(self).pop("_recorded", None)
