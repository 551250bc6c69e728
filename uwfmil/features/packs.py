"""Many images' arrays in one file, which one task appends to. A killed task loses only the record that it was writing.

A record is a prefix, a JSON header and its arrays. Each has a checksum, seeded with the store's and the image's key, so
that content from anywhere else fails too. A finished pack ends in an index; one without is read from its start.
"""

import json
import os
import secrets
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import DamagedFile, Json, make_shared, naming_full_folder, share

SUFFIX = ".pack"
RECORD, INDEX = b"uwr1", b"uwi1"  # the digit is the format's version
PREFIX = struct.Struct("<4s32sIIQ")  # the mark, the image's key, the header's length and checksum, the arrays' length
FOOTER = struct.Struct("<4sIQ")  # the mark, and the index's checksum and length


class Place(NamedTuple):
    pack: Path
    offset: int


def _seed(pack: Path, key: str) -> int:
    return zlib.crc32(f"{pack.parent.name}/{key}".encode())


class PackWriter:
    """It makes no file until it has something to write. Threads can share it."""

    def __init__(self, folder: Path) -> None:
        self.path, self.lock = folder / f"{secrets.token_hex(8)}{SUFFIX}", threading.Lock()
        self.file: BinaryIO | None = None
        self.offsets: dict[str, int] = {}

    def add(self, key: str, arrays: Mapping[str, Array], about: Json) -> Place:
        seed, table, parts, length = _seed(self.path, key), {}, [], 0
        for name, array in arrays.items():
            parts.append(part := array.tobytes())
            table[name] = array.dtype.str, array.shape, length, zlib.crc32(part, seed)
            length += len(part)
        header = json.dumps({"about": about, "arrays": table}).encode()
        prefix = PREFIX.pack(RECORD, key.encode(), len(header), zlib.crc32(header, seed), length)
        with self.lock, naming_full_folder(self.path.parent):
            if self.file is None:
                make_shared(self.path.parent)
                self.file = self.path.open("xb")
                share(self.path)
            offset = self.file.tell()
            try:
                self.file.writelines([prefix, header, *parts])
                self.file.flush()
            except OSError:
                self._end_at(offset)
                raise
            self.offsets[key] = offset
            return Place(self.path, offset)

    def _end_at(self, offset: int) -> None:
        """Half a record would hold the last of a full disk, which is needed to report that."""
        assert self.file
        with suppress(OSError):
            self.file.close()
        os.truncate(self.path, offset)
        self.path, self.file, self.offsets = self.path.with_stem(secrets.token_hex(8)), None, {}

    def close(self) -> None:
        with self.lock, naming_full_folder(self.path.parent):
            if self.file:
                with self.file:
                    index = json.dumps(self.offsets).encode()
                    self.file.write(index + FOOTER.pack(INDEX, zlib.crc32(index), len(index)))


def read_offsets(pack: Path) -> dict[str, int]:
    with pack.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= FOOTER.size:
            mark, checksum, length = FOOTER.unpack(os.pread(file.fileno(), FOOTER.size, size - FOOTER.size))
            if mark == INDEX and length <= size - FOOTER.size:
                index = os.pread(file.fileno(), length, size - FOOTER.size - length)
                if zlib.crc32(index) == checksum:
                    return dict(json.loads(index))
        return dict(_scan(file.fileno(), size))


def _scan(descriptor: int, size: int) -> Iterator[tuple[str, int]]:
    offset = 0
    while offset + PREFIX.size <= size:
        mark, key, header, _, arrays = PREFIX.unpack(os.pread(descriptor, PREFIX.size, offset))
        if mark != RECORD or (end := offset + PREFIX.size + header + arrays) > size:
            return
        yield key.decode(errors="replace"), offset
        offset = end


def read_record(place: Place, key: str, names: Sequence[str] | None) -> tuple[dict[str, Array], Json]:
    """The named arrays, or all of them, and the description."""
    seed, arrays = _seed(place.pack, key), {}
    with place.pack.open("rb") as file, suppress(struct.error):
        file.seek(place.offset)
        mark, found, length, checksum, _ = PREFIX.unpack(file.read(PREFIX.size))
        if (mark, found) == (RECORD, key.encode()) and zlib.crc32(text := file.read(length), seed) == checksum:
            header, start = json.loads(text), place.offset + PREFIX.size + length
            for name in header["arrays"] if names is None else names:
                kind, shape, offset, checksum = header["arrays"][name]
                arrays[name] = np.empty(shape, kind)
                view = arrays[name].reshape(-1).view(np.uint8).data
                if os.preadv(file.fileno(), [view], start + offset) < len(view) or zlib.crc32(view, seed) != checksum:
                    break
            else:
                return arrays, header["about"]
    raise DamagedFile(f"{place.pack} is cut short or damaged")
