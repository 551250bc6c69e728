"""A pack: many images' arrays in one file, since quotas count files. One task appends to it.

A record is a prefix, a JSON header and its arrays, so a killed task loses only the record that it was writing. The
header and each array have a checksum, seeded with the store's and the image's key, so that content from anywhere else
fails too. A finished pack ends in an index. One without is read from its start.
"""

import json
import os
import re
import secrets
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import DamagedFile, Json, make_shared, naming_full_folder, share

SUFFIX = ".pack"
KEY_LENGTH = 32  # hex digits of an image's hash
RECORD_MARK = b"uwr1"  # the digit is the format's version
INDEX_MARK = b"uwi1"
PREFIX = struct.Struct("<4s32sIIQ")  # the mark, the image's key, the header's length and checksum, the arrays' length
FOOTER = struct.Struct("<4sIQ")  # the mark, and the index's checksum and length


class Location(NamedTuple):
    """Where a record starts."""

    pack: Path
    offset: int


def is_pack_name(name: str) -> bool:
    """Whether a PackWriter could have named a file so."""
    return re.fullmatch("[0-9a-f]{16}" + re.escape(SUFFIX), name) is not None


def _new_pack(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}{SUFFIX}"


def _checksum_seed(pack: Path, key: str) -> int:
    return zlib.crc32(f"{pack.parent.name}/{key}".encode())


class PackWriter:
    """Appends records to a new pack, which it creates at the first of them. Threads can share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = _new_pack(folder)
        self.lock = threading.Lock()
        self.file: BinaryIO | None = None
        self.offsets: dict[str, int] = {}

    def add(self, key: str, arrays: Mapping[str, Array], about: Json) -> Location:
        record = _record(key, arrays, about, _checksum_seed(self.path, key))
        with self.lock, naming_full_folder(self.folder):
            if self.file is None:
                make_shared(self.folder)
                self.file = self.path.open("xb")
                share(self.path)
            offset = self.file.tell()
            try:
                self.file.writelines(record)
                self.file.flush()
            except OSError:
                self._abandon_at(offset)
                raise
            self.offsets[key] = offset
            return Location(self.path, offset)

    def close(self) -> None:
        with self.lock, naming_full_folder(self.folder):
            if self.file is None:
                return
            index = json.dumps(self.offsets).encode()
            with self.file:
                self.file.write(index + FOOTER.pack(INDEX_MARK, zlib.crc32(index), len(index)))

    def _abandon_at(self, offset: int) -> None:
        """Cuts off half a record: it holds the last bytes of a full disk, and they are needed to report the failure."""
        assert self.file
        with suppress(OSError):
            self.file.close()
        os.truncate(self.path, offset)
        self.path = _new_pack(self.folder)
        self.file = None
        self.offsets = {}


def _record(key: str, arrays: Mapping[str, Array], about: Json, seed: int) -> list[bytes]:
    table = {}
    contents = []
    length = 0
    for name, array in arrays.items():
        content = array.tobytes()
        table[name] = (array.dtype.str, array.shape, length, zlib.crc32(content, seed))
        contents.append(content)
        length += len(content)
    header = json.dumps({"about": about, "arrays": table}).encode()
    prefix = PREFIX.pack(RECORD_MARK, key.encode(), len(header), zlib.crc32(header, seed), length)
    return [prefix, header, *contents]


def read_offsets(pack: Path) -> dict[str, int]:
    """Where each image's record starts, by its key."""
    with pack.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return _read_index(file.fileno(), size) or _scan(file.fileno(), size)


def _read_index(descriptor: int, size: int) -> dict[str, int] | None:
    """None if the pack was never finished, or its index is damaged."""
    end = size - FOOTER.size
    if end < 0:
        return None
    mark, checksum, length = FOOTER.unpack(os.pread(descriptor, FOOTER.size, end))
    if mark != INDEX_MARK or length > end:
        return None
    index = os.pread(descriptor, length, end - length)
    if zlib.crc32(index) != checksum:
        return None
    return dict(json.loads(index))


def _scan(descriptor: int, size: int) -> dict[str, int]:
    """Walks from record to record, as far as they are whole."""
    offsets = {}
    offset = 0
    while offset + PREFIX.size <= size:
        mark, key, header_length, _, arrays_length = PREFIX.unpack(os.pread(descriptor, PREFIX.size, offset))
        end = offset + PREFIX.size + header_length + arrays_length
        if mark != RECORD_MARK or end > size:
            break
        offsets[key.decode(errors="replace")] = offset
        offset = end
    return offsets


def read_record(location: Location, key: str, names: Sequence[str] | None) -> tuple[dict[str, Array], Json]:
    """The named arrays, or all of them, and the description."""
    seed = _checksum_seed(location.pack, key)
    with location.pack.open("rb") as file:
        file.seek(location.offset)
        prefix = file.read(PREFIX.size)
        if len(prefix) < PREFIX.size:
            raise _damaged(location)
        mark, stored_key, header_length, checksum, _ = PREFIX.unpack(prefix)
        if mark != RECORD_MARK or stored_key != key.encode():
            raise _damaged(location)
        text = file.read(header_length)
        if zlib.crc32(text, seed) != checksum:
            raise _damaged(location)
        header = json.loads(text)

        start = location.offset + PREFIX.size + header_length
        arrays = {}
        for name in header["arrays"] if names is None else names:
            dtype, shape, offset, checksum = header["arrays"][name]
            array = np.empty(shape, dtype)
            content = array.reshape(-1).view(np.uint8).data  # read straight into the array, with no copy
            length = os.preadv(file.fileno(), [content], start + offset)
            if length < len(content) or zlib.crc32(content, seed) != checksum:
                raise _damaged(location)
            arrays[name] = array
    return arrays, header["about"]


def _damaged(location: Location) -> DamagedFile:
    return DamagedFile(f"{location.pack} is cut short or damaged")
