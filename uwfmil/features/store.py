"""A feature store: each image's arrays under one set of settings."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.arrays import Array
from uwfmil.core.files import DamagedFile, Json
from uwfmil.features.packs import KEY_LENGTH, SUFFIX, Location, PackWriter, read_offsets, read_record
from uwfmil.migrations import cache_layout

Keep = Callable[[str, Mapping[str, Array], Json], None]  # stores an image's arrays and description under its hash


class _Entry(NamedTuple):
    """What has been read for one image, and the file that held it."""

    file: Path
    arrays: dict[str, Array]
    about: Json


class ArrayStore:
    """A folder of packs, in which an image's arrays are found by its hash and checked as they are read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._locations: dict[str, list[Location]] | None = None

    @property
    def key(self) -> str:
        return self.folder.name

    def packs(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{SUFFIX}"))

    def count(self) -> int:
        """The number of images."""
        return len(self._index()) + len(cache_layout.entry_files(self.folder))

    def read(self, sha256: str, names: Sequence[str] | None = None) -> tuple[dict[str, Array], Json]:
        """The named arrays, or all of them, and the description."""
        entry = self._find(sha256, names)
        return entry.arrays, entry.about

    def verified_file(self, sha256: str) -> Path | None:
        """The file that holds this image, if every one of its arrays passes its check."""
        try:
            return self._find(sha256, None).file
        except DamagedFile:
            return None

    def files(self, hashes: Iterable[str]) -> list[Path]:
        """Every file that holds one of these images."""
        index = self._index()
        files: set[Path] = set()
        for sha256 in hashes:
            locations = index.get(sha256[:KEY_LENGTH])
            if locations:
                files.update(location.pack for location in locations)
            else:
                files.add(cache_layout.entry_file(self.folder, sha256))
        return sorted(files)

    def mark_changed(self, hashes: Iterable[str]) -> None:
        """Touches these images' packs, so that the tasks which wrote them no longer count as done."""
        files = self.files(hashes)
        if any(file.suffix != SUFFIX for file in files):
            # Some image is in no pack's index. A pack that has lost its records no longer says what it held.
            files = self.packs()
        for file in files:
            with suppress(OSError):
                os.utime(file)

    @contextmanager
    def writing(self) -> Iterator[Keep]:
        """Yields a function that adds one image to a new pack."""
        index = self._index()
        with closing(PackWriter(self.folder)) as pack:

            def keep(sha256: str, arrays: Mapping[str, Array], about: Json) -> None:
                key = sha256[:KEY_LENGTH]
                location = pack.add(key, arrays, about)
                index.setdefault(key, []).insert(0, location)

            yield keep

    def _index(self) -> dict[str, list[Location]]:
        """Where each image's records were at the first use, with what has been written through this object since."""
        with self._lock:
            if self._locations is None:
                self._locations = {}
                for pack in self.packs():
                    with suppress(FileNotFoundError):
                        for key, offset in read_offsets(pack).items():
                            self._locations.setdefault(key, []).append(Location(pack, offset))
            return self._locations

    def _find(self, sha256: str, names: Sequence[str] | None) -> _Entry:
        """An image that was made again has several records, and any that passes its check will do."""
        key = sha256[:KEY_LENGTH]
        for location in self._index().get(key, []):
            with suppress(DamagedFile, FileNotFoundError):
                arrays, about = read_record(location, key, names)
                return _Entry(location.pack, arrays, about)
        with suppress(DamagedFile, FileNotFoundError):
            arrays, about = cache_layout.read_entry(self.folder, sha256, names)
            return _Entry(cache_layout.entry_file(self.folder, sha256), arrays, about)
        raise DamagedFile(f"an image's entry in {self.folder} is missing, cut short or damaged")
