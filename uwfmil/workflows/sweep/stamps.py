"""Tells which images have changed from their sizes and times, and reads only those whose time alone has."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from uwfmil.core.arrays import is_whole
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.keys import stamp_of
from uwfmil.features.prepare import read_facts
from uwfmil.imaging.pixels import PLAIN_SUFFIXES, content_hash

MOST_HASHED = 2000  # past this, a login node leaves the reading to the tasks, which then find nothing to redo


class Stamps:
    """An image's token is the first stamp that its present content had."""

    def __init__(self, state: Path) -> None:
        self.state, self.hashed = state, 0
        self.known: dict[str, list[str]] = read_json_if_there(state / "stamps.json").get("images", {})
        self.changed = False

    @cached_property
    def _hashes(self) -> dict[tuple[str, str], str]:
        manifests = [path for path in (self.state / "prepared").glob("*.safetensors") if is_whole(path)]
        return {(fact["path"], fact["stamp"]): fact["sha256"] for fact in read_facts(manifests)}

    def tokens(self, paths: Iterable[str]) -> list[str]:
        """Marked for the formats whose decoding has been corrected, so that they are looked at again."""
        return [self._token(path) + ("" if path.lower().endswith(PLAIN_SUFFIXES) else ":2") for path in paths]

    def _token(self, path: str) -> str:
        now = stamp_of(path)
        stamp, token = self.known.get(path, ("", now))
        if stamp != now:
            token = token if stamp and self._same_content(path, now, stamp, token) else now
            self.known[path], self.changed = [now, token], True
        return token

    def _same_content(self, path: str, now: str, stamp: str, token: str) -> bool:
        if now.partition(":")[0] != stamp.partition(":")[0] or self.hashed >= MOST_HASHED:
            return False
        self.hashed += 1
        return content_hash(Path(path)) == (self._hashes.get((path, stamp)) or self._hashes.get((path, token)))

    def save(self) -> None:
        if self.changed:
            write_json(self.state / "stamps.json", {"images": self.known})
