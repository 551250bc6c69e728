"""Puts a new shard set in the place of an old one, and touches no file that `uwfmil shard` did not write.

Every new file is first written whole under private/state. A journal then lists the renames that put them in place.
A kill before the journal is written leaves the old set as it was. After that, the next command finishes the renames.
"""

import json
import os
import re
import tarfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from uwfmil.core.files import read_json_if_there, remove_partial_files, write_json
from uwfmil.core.ownership import OwnFiles
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX, STATE_FOLDER, has_own_index, read_index
from uwfmil.shards.sources import LEFT_OUT, SIGNATURES, SOURCE_MAP

JOURNAL = f"{STATE_FOLDER}/replacing.json"
PRIVATE_RECORDS = (f"{PRIVATE}/{SOURCE_MAP}", f"{PRIVATE}/{LEFT_OUT}", f"{PRIVATE}/{SIGNATURES}")
SHARD_STEM = re.compile(r"(?:train|val|test)-\d{6}")
FIRST_MEMBER = re.compile(rf"({SHARD_STEM.pattern})-000000\.(?:png|jpg)")


class ShardSetFolder:
    """The folder that `uwfmil shard --out` names."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def require_replaceable(self, tars: Collection[str]) -> None:
        """Raises if a set with these tars would replace somebody else's file."""
        OwnFiles(self.path, self._is_own).require_replaceable([*tars, INDEX, *PRIVATE_RECORDS])

    def publish(self, drafts: Mapping[str, Path], tars: Collection[str]) -> None:
        """Moves each draft to its name, in order. `tars` are all those of the new set, new or kept."""
        self.require_replaceable(tars)
        for draft in drafts.values():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        # Anyone who lists the folder would read the spare tars of an earlier, larger set.
        spare = [path.name for path in self.path.glob("*.tar") if path.name not in tars and self._is_own(path)]
        moves = [[str(draft.relative_to(self.path)), name] for name, draft in drafts.items()]
        write_json(self.path / JOURNAL, {"moves": moves, "spare": spare})
        self.finish_publishing()
        remove_partial_files(self.path)

    def finish_publishing(self) -> None:
        """Carries out the journal, if there is one. It is harmless to do twice."""
        journal = read_json_if_there(self.path / JOURNAL)
        if not journal:
            return
        for draft, name in journal["moves"]:
            with suppress(FileNotFoundError):  # it has been moved already
                (self.path / draft).replace(self.path / name)
        for name in journal["spare"]:
            (self.path / name).unlink(missing_ok=True)
        (self.path / JOURNAL).unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        if path.suffix == ".tar":
            return self._is_own_tar(path)
        if has_own_index(self.path):
            return True
        has_state = (self.path / STATE_FOLDER).is_dir()
        if path.name == INDEX:
            return has_state and _is_damaged_json(path)
        return has_state

    def _is_own_tar(self, path: Path) -> bool:
        """Ours start with a generated key and have no time. One that is too damaged to show that must be indexed."""
        is_indexed = path.name in self._indexed_tars
        try:
            with tarfile.open(path, "r:") as tar:
                first = tar.next()
        except (tarfile.TarError, OSError):
            return is_indexed
        if first is None:  # every image of the shard was left out
            return is_indexed or SHARD_STEM.fullmatch(path.stem) is not None
        generated = FIRST_MEMBER.fullmatch(first.name)
        if not generated or first.mtime:
            return False
        return is_indexed or generated[1] == path.stem

    @cached_property
    def _indexed_tars(self) -> set[str]:
        if not has_own_index(self.path):
            return set()
        return {shard.name for shard in read_index(self.path).shards}


def _is_damaged_json(path: Path) -> bool:
    """As against sound JSON that another tool wrote."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return True
    return False
