"""Tells which of a sweep's images have changed, and which have only been touched, copied or moved.

An image whose stamp is as it was is not read. Any other is hashed, and compared with what was prepared.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example
from uwfmil.core.arrays import is_whole
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.iterables import grouped, map_ahead
from uwfmil.core.keys import stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress
from uwfmil.features.prepare import read_facts
from uwfmil.imaging.pixels import content_hash, unreadable_source
from uwfmil.migrations.sweep_folder import is_released_stamp

MAX_READERS = 8


class ImageRecord(NamedTuple):
    """What a sweep remembers of the file at one path."""

    stamp: str  # when it was last seen
    content_id: str  # the first stamp that its present content had
    first_path: str = ""  # where it was first seen, if that was somewhere else
    sha256: str = ""  # once the planner has had to read it

    @property
    def size(self) -> str:
        return _size_in(self.stamp)


def _size_in(stamp: str) -> str:
    return stamp.partition(":")[0]


class ImageStamps:
    """A sweep's record of its image files, in state/stamps.json.

    Task keys are made of first paths and content ids, so they outlast a touch, a copy or a move.
    """

    def __init__(self, state: Path) -> None:
        self.state = state
        stored = read_json_if_there(state / "stamps.json")
        self.earlier = {path: ImageRecord(*values) for path, values in stored.get("images", {}).items()}
        self.records = dict(self.earlier)
        self._earlier_sources = stored.get("sources", {})
        self._sources = dict(self._earlier_sources)  # each data set's first `source` and `image_root`

    def trace(self, cohorts: Mapping[str, Cohort]) -> dict[str, Cohort]:
        """Looks at every image. Returns the cohorts with the first path of each one that has moved."""
        paths: set[str] = set()
        for cohort in cohorts.values():
            for example in cohort.examples:
                paths.update(image.path for image in example.images)
        self._update({path: stamp_of(path) for path in sorted(paths)})

        traced = {}
        for name, cohort in cohorts.items():
            traced[name] = replace(cohort, examples=[self._with_first_paths(example) for example in cohort.examples])
        return traced

    def content_id(self, path: str) -> str:
        """Changes when the file's content does, and only then."""
        return self.records[path].content_id

    def at_first_paths(self, name: str, cohort: Cohort) -> Cohort:
        """The cohort with the paths that its table and images had when the sweep first saw them."""
        paths = self._sources.setdefault(name, cohort.spec.model_dump(include={"source", "image_root"}))
        examples = [example.at_first_paths() for example in cohort.examples]
        return replace(cohort, spec=cohort.spec.model_copy(update=paths), examples=examples)

    def save(self) -> None:
        if self.records != self.earlier or self._sources != self._earlier_sources:
            write_json(self.state / "stamps.json", {"images": self.records, "sources": self._sources})

    def _update(self, stamps: dict[str, str]) -> None:
        # A path that the study no longer has may be where one of its new paths used to be.
        departed = [path for path in self.earlier if path not in stamps]
        departed_sizes = {(Path(path).name, self.earlier[path].size) for path in departed}
        in_doubt = [path for path, stamp in stamps.items() if self._is_in_doubt(path, stamp, departed_sizes)]
        hashes = _hash_images(in_doubt)
        origins: dict[tuple[str, str], list[str]] = {}
        if hashes:
            origins = grouped(((Path(path).name, self._earlier_hash(path)), path) for path in departed)

        taken = set(stamps)  # no two images may go by one first path
        for path, stamp in stamps.items():
            sha256 = hashes.get(path, "")
            if path in self.earlier:
                record = self._seen_again(path, stamp, sha256)
            elif sha256 and origins.get((Path(path).name, sha256)):
                origin = origins[Path(path).name, sha256].pop(0)
                moved = self.earlier[origin]
                record = ImageRecord(stamp, moved.content_id, moved.first_path or origin, sha256)
            else:
                record = ImageRecord(stamp, content_id=stamp)
            if record.first_path in taken:
                record = record._replace(first_path="")
            taken.add(record.first_path or path)
            self.records[path] = record

    def _is_in_doubt(self, path: str, stamp: str, departed_sizes: set[tuple[str, str]]) -> bool:
        """Whether only its hash can tell if this is a file that the sweep already knows."""
        record = self.earlier.get(path)
        if record is None:
            return bool(departed_sizes) and (Path(path).name, _size_in(stamp)) in departed_sizes
        if is_released_stamp(record.stamp):  # the prepare tasks hash it anyway, and not on a login node
            return False
        return record.stamp != stamp and record.size == _size_in(stamp) and bool(self._earlier_hash(path))

    def _seen_again(self, path: str, stamp: str, sha256: str) -> ImageRecord:
        record = self.earlier[path]
        if record.stamp == stamp:
            return record
        if sha256 and sha256 == self._earlier_hash(path):
            return ImageRecord(stamp, record.content_id, record.first_path, sha256)
        return ImageRecord(stamp, stamp, record.first_path, sha256)

    def _earlier_hash(self, path: str) -> str:
        """Of the content that was last seen at this path. It is empty if that was never read."""
        record = self.earlier[path]
        if record.sha256:
            return record.sha256
        hashes: set[str] = set()
        for stamp in (record.stamp, record.content_id):
            hashes.update(self._prepared_hashes.get((record.first_path or path, stamp), []))
        return hashes.pop() if len(hashes) == 1 else ""

    @cached_property
    def _prepared_hashes(self) -> dict[tuple[str, str], list[str]]:
        """What the prepare tasks found, by first path and stamp."""
        manifests = [path for path in (self.state / "prepared").glob("*.safetensors") if is_whole(path)]
        facts = read_facts(manifests)
        return grouped(((fact.get("first") or fact["path"], fact["stamp"]), fact["sha256"]) for fact in facts)

    def _with_first_paths(self, example: Example) -> Example:
        images = [image._replace(first_path=self.records[image.path].first_path) for image in example.images]
        return example._replace(images=tuple(images))


def _hash_images(paths: list[str]) -> dict[str, str]:
    hashes: dict[str, str] = {}
    if not paths:
        return hashes
    found = map_ahead(content_hash, map(Path, paths), min(MAX_READERS, cores()))
    with progress("Checking images that were touched, copied or moved", len(paths)) as show:
        try:
            for path, sha256 in zip(paths, found, strict=True):
                hashes[path] = sha256
                show(len(hashes), "")
        except OSError as error:
            raise unreadable_source(error) from None
    return hashes
