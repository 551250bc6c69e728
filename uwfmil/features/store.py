"""What is kept of each image under one set of settings: found by the image's hash, and checked as it is read."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import DamagedFile, Json
from uwfmil.features.packs import SUFFIX, PackWriter, Place, read_offsets, read_record

Keep = Callable[[str, Mapping[str, Array], Json], None]
KEY_LENGTH = 32
NEVER_BLANK = ("pixels", "mean", "cls", "tokens")


class ArrayStore:
    """Packs, since quotas count files. The first release's file for each image is read too."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._places: dict[str, list[Place]] | None = None

    @property
    def key(self) -> str:
        return self.folder.name

    def single_file(self, sha256: str) -> Path:
        return self.folder.joinpath(sha256[:2], f"{sha256[2:KEY_LENGTH]}.safetensors")

    def single_files(self) -> Iterator[Path]:
        return self.folder.glob("*/*.safetensors")

    def _index(self) -> dict[str, list[Place]]:
        """As it was at the first use, with what has been written through this object since."""
        with self._lock:
            if self._places is None:
                self._places = {}
                for pack in sorted(self.folder.glob(f"*{SUFFIX}")):
                    with suppress(FileNotFoundError):
                        for key, offset in read_offsets(pack).items():
                            self._places.setdefault(key, []).append(Place(pack, offset))
            return self._places

    def count(self) -> int:
        return len(self._index()) + sum(1 for _ in self.single_files())

    def _find(self, sha256: str, names: Sequence[str] | None) -> tuple[Path, dict[str, Array], Json]:
        """An image that was made again has several records, and any that passes will do."""
        places = self._index().get(key := sha256[:KEY_LENGTH], [])
        for place in places:
            with suppress(DamagedFile, FileNotFoundError):
                return place.pack, *read_record(place, key, names)
        with suppress(DamagedFile, FileNotFoundError):
            arrays, about = read_arrays(path := self.single_file(sha256), None if names is None else tuple(names))
            # These have no checksums, so zeros are all that can be found.
            if all(arrays[name].any() for name in NEVER_BLANK if name in arrays):
                return path, arrays, about
        raise DamagedFile(f"an image's entry in {self.folder} is missing, cut short or damaged")

    def read(self, sha256: str, names: Sequence[str] | None = None) -> tuple[dict[str, Array], Json]:
        return self._find(sha256, names)[1:]

    def verified_file(self, sha256: str) -> Path | None:
        """The file that holds it, having checked all of it."""
        try:
            return self._find(sha256, None)[0]
        except DamagedFile:
            return None

    def files(self, hashes: Iterable[str]) -> list[Path]:
        """All that hold these images."""
        index, found = self._index(), set()
        for sha256 in hashes:
            places = index.get(sha256[:KEY_LENGTH])
            found |= {place.pack for place in places} if places else {self.single_file(sha256)}
        return sorted(found)

    def mark_changed(self, hashes: Iterable[str]) -> None:
        """So that the tasks which made these no longer count as done."""
        found = self.files(hashes)
        # A pack that has lost its index and its records no longer says what it held.
        for path in found if all(each.suffix == SUFFIX for each in found) else self.folder.glob(f"*{SUFFIX}"):
            with suppress(OSError):
                os.utime(path)

    @contextmanager
    def writing(self) -> Iterator[Keep]:
        index = self._index()
        with closing(PackWriter(self.folder)) as pack:

            def keep(sha256: str, arrays: Mapping[str, Array], about: Json) -> None:
                place = pack.add(key := sha256[:KEY_LENGTH], arrays, about)
                index.setdefault(key, []).insert(0, place)

            yield keep
