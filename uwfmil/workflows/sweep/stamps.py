"""Tells which images have changed from their sizes and times, and reads only those whose time or place alone has."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example
from uwfmil.core.arrays import is_whole
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import stamp_of
from uwfmil.features.prepare import read_facts
from uwfmil.imaging.pixels import PLAIN_SUFFIXES, content_hash

MOST_HASHED = 2000  # past this, a login node leaves the reading to the tasks, which then find nothing to redo

MOST_NAMESAKES = 8  # files of one name and size. More, as in a folder for each patient, are not searched


class Known(NamedTuple):
    stamp: str
    token: str  # the first stamp that its present content had
    first: str = ""  # and the first path, if that was another


def size_in(stamp: str) -> str:
    return stamp.partition(":")[0]


class Stamps:
    """Task keys are made of first paths and tokens, so they outlast a move, a copy or a touch."""

    def __init__(self, state: Path) -> None:
        stored = read_json_if_there(state / "stamps.json")
        self.state, self.hashed, self.all_agreed = state, 0, True
        self.before = {path: Known(*values) for path, values in stored.get("images", {}).items()}
        self.known, self.sources = dict(self.before), dict(stored.get("sources", {}))
        self.stored_sources = dict(self.sources)

    def traced(self, cohorts: Mapping[str, Cohort]) -> dict[str, Cohort]:
        """With the first path of each image that has moved."""
        paths = {example.image.path for cohort in cohorts.values() for example in cohort.examples}
        taken = set(paths)  # no two images may go by one first path
        for path in sorted(paths):
            known = self._look(path, paths)
            self.known[path] = known._replace(first="") if known.first in taken else known
            taken.add(known.first or path)

        def placed(example: Example) -> Example:
            images = (image._replace(first_path=self.known[image.path].first) for image in example.images)
            return example._replace(images=tuple(images))

        return {name: replace(cohort, examples=[*map(placed, cohort.examples)]) for name, cohort in cohorts.items()}

    def unmoved(self, name: str, cohort: Cohort) -> Cohort:
        """As it would be where it first lay."""
        places = self.sources.setdefault(name, cohort.spec.model_dump(include={"source", "image_root"}))
        examples = [example.at_first_paths() for example in cohort.examples]
        return replace(cohort, spec=cohort.spec.model_copy(update=places), examples=examples)

    def token(self, path: str) -> str:
        """Marked for the formats whose decoding has been corrected, so that they are looked at again."""
        return self.known[path].token + ("" if path.lower().endswith(PLAIN_SUFFIXES) else ":2")

    def _look(self, path: str, present: set[str]) -> Known:
        now = stamp_of(path)
        if known := self.before.get(path):
            is_same = known.stamp == now or self._same_content(path, now, known.first or path, known)
            return known._replace(stamp=now) if is_same else Known(now, now, known.first)
        for old in self._namesakes.get((Path(path).name, size_in(now)), []) if self.before else []:
            if old not in present and self._has_moved(path, now, old):
                first = self.before[old].first or old
                return Known(now, self.before[old].token, "" if first == path else first)
        return Known(now, now)

    @cached_property
    def _namesakes(self) -> dict[tuple[str, str], list[str]]:
        found = grouped(((Path(path).name, size_in(known.stamp)), path) for path, known in self.before.items())
        return {key: paths for key, paths in found.items() if len(paths) <= MOST_NAMESAKES}

    def _has_moved(self, path: str, now: str, old: str) -> bool:
        known = self.before[old]
        if self.hashed >= MOST_HASHED:  # with that many found the same, the rest are judged by their times
            return self.all_agreed and known.stamp == now
        is_same = self._same_content(path, now, known.first or old, known)
        self.all_agreed &= is_same
        return is_same

    @cached_property
    def _hashes(self) -> dict[tuple[str, str], str]:
        manifests = [path for path in (self.state / "prepared").glob("*.safetensors") if is_whole(path)]
        return {(fact.get("first") or fact["path"], fact["stamp"]): fact["sha256"] for fact in read_facts(manifests)}

    def _same_content(self, path: str, now: str, first: str, known: Known) -> bool:
        if size_in(now) != size_in(known.stamp) or self.hashed >= MOST_HASHED:
            return False
        self.hashed += 1
        expected = self._hashes.get((first, known.stamp)) or self._hashes.get((first, known.token))
        return content_hash(Path(path)) == expected

    def save(self) -> None:
        if (self.known, self.sources) != (self.before, self.stored_sources):
            write_json(self.state / "stamps.json", {"images": self.known, "sources": self.sources})
