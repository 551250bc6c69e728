"""The record of the command that made a shard set, so that a forgotten flag cannot quietly replace it."""

import os
from pathlib import Path

from uwfmil.cluster.ledger import Ledger
from uwfmil.core.config import Settings
from uwfmil.core.files import Json, read_json_if_there, write_json
from uwfmil.migrations.shards import upgrade_origin

ORIGIN_FILE = "origin.json"


class Origin(Settings):
    """The images, flags and settings that a shard set was made from."""

    source: str  # the table or folder of images
    reading: Json  # the flags that say how to read it
    exclude: list[str]
    settings: Json
    folder: str  # where the set was at the time
    pillow_png: bool = False  # a shard that is packed again must get its old bytes, or runs on it could not resume

    def is_same_command(self, other: "Origin") -> bool:
        """It still is after a project has been copied or moved, with the shards in it."""
        if (self.reading, self.settings) != (other.reading, other.settings):
            return False
        if len(self.exclude) != len(other.exclude) or not self._is_same_path(self.source, other, other.source):
            return False
        return all(self._excludes(other, path) for path in other.exclude)

    def _excludes(self, other: "Origin", their_path: str) -> bool:
        return any(self._is_same_path(path, other, their_path) for path in self.exclude)

    def _is_same_path(self, path: str, other: "Origin", their_path: str) -> bool:
        if path == their_path:
            return True
        if not (self.folder and other.folder):
            return False
        return os.path.relpath(path, self.folder) == os.path.relpath(their_path, other.folder)

    def write(self, path: Path) -> None:
        command = self.model_dump(exclude={"folder", "pillow_png"})
        write_json(path, {"origin": command, "folder": self.folder, "pillow_png": self.pillow_png})


def read_origin(ledger: Ledger) -> Origin | None:
    jobs = ledger.jobs()
    record = upgrade_origin(read_json_if_there(ledger.folder / ORIGIN_FILE), jobs[-1].folder if jobs else "")
    if not record:
        return None
    return Origin(**record["origin"], folder=record["folder"], pillow_png=record["pillow_png"])
