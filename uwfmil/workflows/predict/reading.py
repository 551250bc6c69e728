"""Takes examples from their files through the networks, by way of the cache where there is one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.core.iterables import chunks, map_ahead
from uwfmil.core.keys import hash_file, stamp_of
from uwfmil.core.machine import cores
from uwfmil.features.prepare import stored_canvas
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.pixels import changed_source, content_hash
from uwfmil.imaging.reasons import NO_FILE, Reason, Rejected
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.workflows.predict.cache import CacheWriter, PredictionCache, Reading

if TYPE_CHECKING:
    from uwfmil.features.encode import EncodedImage

MAX_READERS = 8  # threads
BLOCK = 512  # examples that are looked up together. Their files are still in memory when they come to be decoded

Item = TypeVar("Item")
Result = TypeVar("Result")


class ReadExample(NamedTuple):
    """An example, and what the networks made of it."""

    row: int  # its number among all the examples that were asked for
    example: Example
    reading: Reading
    # For each usable image. They are empty where the reading came from the cache.
    canvases: Sequence[Canvas] = ()
    encoded: "Sequence[EncodedImage]" = ()

    @property
    def images(self) -> list[ImageFile]:
        """The usable ones."""
        pairs = zip(self.example.images, self.reading.outcomes, strict=True)
        return [image for image, outcome in pairs if not isinstance(outcome, Reason)]

    @property
    def faults(self) -> list[tuple[ImageFile, Reason]]:
        """The others."""
        pairs = zip(self.example.images, self.reading.outcomes, strict=True)
        return [(image, outcome) for image, outcome in pairs if isinstance(outcome, Reason)]


class _File(NamedTuple):
    """An image's file, as it was when it was looked for in the cache."""

    path: str  # empty if there is no such file
    stamp: str = ""  # it and the hash are empty where there is no cache
    sha256: str = ""


class _Wanted(NamedTuple):
    """An example that has still to be read."""

    row: int
    example: Example
    files: list[_File]

    @property
    def hashes(self) -> list[str]:
        return [file.sha256 for file in self.files]


class _Decoded(NamedTuple):
    """An example whose files have been opened."""

    wanted: _Wanted
    outcomes: list[Canvas | Reason]  # for each of its images

    @property
    def canvases(self) -> list[Canvas]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Canvas)]


class ExampleReader:
    """Reads any number of examples, and holds the pixels and features of only a few at a time."""

    def __init__(self, ensemble: Ensemble, images: Images, cache: Path | None = None) -> None:
        self.ensemble = ensemble
        self.images = images
        self.cache = PredictionCache(cache, ensemble, images) if cache else None
        self.spared = 0  # examples so far that the cache has spared the encoder

    def read(self, examples: Sequence[Example], *, needs_canvases: bool = False) -> Iterator[ReadExample]:
        """Each example comes back once. Those that the cache holds can overtake the others."""
        if self.cache is None:
            wanted = (
                _Wanted(row, example, [_File(image.path) for image in example.images])
                for row, example in enumerate(examples)
            )
            for decoded, encoded in self._encode(self._decode(wanted)):
                yield self._run_heads(decoded, encoded)
            return

        with self.cache.writing() as writer:
            for block in chunks(enumerate(examples), BLOCK):
                yield from self._read_with_cache(block, writer, needs_canvases)

    def _read_with_cache(
        self, block: list[tuple[int, Example]], writer: CacheWriter, needs_canvases: bool
    ) -> Iterator[ReadExample]:
        assert self.cache
        unread = []
        for wanted in _in_threads(_with_hashes, block):
            reading = None if needs_canvases else self.cache.reading(wanted.hashes)
            if reading:
                self.spared += 1
                yield ReadExample(wanted.row, wanted.example, reading)
            else:
                unread.append(wanted)

        for decoded, encoded in self._features(unread, writer):
            read = self._run_heads(decoded, encoded)
            writer.keep_reading(decoded.wanted.hashes, read.reading)
            yield read

    def _features(self, unread: list[_Wanted], writer: CacheWriter) -> "Iterator[tuple[_Decoded, list[EncodedImage]]]":
        """First those that the cache holds, and then the encoder's, which are added to it."""
        assert self.cache
        stored = []
        lacking = []
        for wanted in unread:
            if self.cache.has_features(wanted.hashes):
                stored.append(wanted)
            else:
                lacking.append(wanted)

        for decoded in self._decode(stored):
            self.spared += 1
            yield decoded, [self.cache.read_features(sha256) for sha256 in _usable_hashes(decoded)]
        if not lacking:
            return
        for decoded, encoded in self._encode(self._decode(lacking)):
            for sha256, image in zip(_usable_hashes(decoded), encoded, strict=True):
                writer.keep_features(sha256, image)
            yield decoded, encoded

    def _decode(self, examples: Iterable[_Wanted]) -> Iterator[_Decoded]:
        ours, threads = itertools.tee(examples)
        outcomes = _in_threads(self._canvas, (file for wanted in threads for file in wanted.files))
        for wanted in ours:
            yield _Decoded(wanted, list(itertools.islice(outcomes, len(wanted.files))))

    def _canvas(self, file: _File) -> Canvas | Reason:
        if not file.path:
            return NO_FILE
        path = Path(file.path)
        outcome: Canvas | Reason
        try:
            canvas = stored_canvas(self.cache.prepared, file.sha256, path) if self.cache else None
            canvas = canvas or load_canvas(path, self.images)
            outcome = canvas._replace(facts={**canvas.facts, "sha256": hash_file(path)})
        except Rejected as rejection:
            outcome = rejection.reason
        if file.stamp and stamp_of(path) != file.stamp:  # it would be stored under the hash of other bytes
            raise changed_source()
        return outcome

    def _encode(self, examples: Iterable[_Decoded]) -> "Iterator[tuple[_Decoded, list[EncodedImage]]]":
        ours, encoders = itertools.tee(examples)
        images = self.ensemble.networks.encode(canvas for decoded in encoders for canvas in decoded.canvases)
        for decoded in ours:
            yield decoded, list(itertools.islice(images, len(decoded.canvases)))

    def _run_heads(self, decoded: _Decoded, encoded: "list[EncodedImage]") -> ReadExample:
        outcomes = [outcome.facts if isinstance(outcome, Canvas) else outcome for outcome in decoded.outcomes]
        results = self.ensemble.networks.run_heads(encoded) if encoded else None
        wanted = decoded.wanted
        return ReadExample(wanted.row, wanted.example, Reading(outcomes, results), decoded.canvases, encoded)


def _in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    return map_ahead(work, items, min(cores(), MAX_READERS))


def _with_hashes(numbered: tuple[int, Example]) -> _Wanted:
    row, example = numbered
    files = []
    for image in example.images:
        if image.path:
            files.append(_File(image.path, stamp_of(image.path), content_hash(Path(image.path))))
        else:
            files.append(_File(""))
    return _Wanted(row, example, files)


def _usable_hashes(decoded: _Decoded) -> list[str]:
    pairs = zip(decoded.wanted.hashes, decoded.outcomes, strict=True)
    return [sha256 for sha256, outcome in pairs if isinstance(outcome, Canvas)]
