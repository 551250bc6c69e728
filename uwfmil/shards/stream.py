"""The one reader of shards. It streams them front to back through webdataset."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.shards.index import Index, Shard, describe_damage
from uwfmil.shards.order import Order

READ_BYTES = 1 << 20  # parallel file systems like large reads
# By a file's first bytes, since a name need not say. Each reads on through files that were joined with `cat`.
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
DAMAGE_ERRORS = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)

Members = Generator[tuple[int, bytes], None, None]  # each image's number in its shard, and its content


@contextmanager
def open_tar(path: Path, buffer_bytes: int = READ_BYTES) -> Iterator[IO[bytes]]:
    """Offsets into it are those of the plain tar, whether or not it is compressed."""
    with path.open("rb", buffering=0) as file:
        first_bytes = file.read(10)
        file.seek(0)
        plain: Any = file
        for magic, decompressor in DECOMPRESSORS.items():
            if re.match(magic, first_bytes):
                plain = decompressor(file)
        # The buffer also serves short seeks backwards, for which a decompressor would start again from the top.
        with io.BufferedReader(plain, buffer_bytes) as buffered:
            yield buffered


def stream_images(index: Index, split: str, order: Order) -> Iterator[bytes]:
    """Each image of `order` in turn. One that its lane reads before its turn is held until then."""
    shards = index.in_split(split)
    first_images = np.cumsum([0, *(shard.count for shard in shards)])
    shard_numbers = np.searchsorted(first_images, order.images, side="right") - 1
    member_numbers = order.images - first_images[shard_numbers]
    turns = list(zip(order.lanes.tolist(), shard_numbers.tolist(), member_numbers.tolist(), strict=True))

    # A lane has one reader for each shard that it crosses.
    remaining: dict[tuple[int, int], set[int]] = defaultdict(set)
    for lane, shard, member in turns:
        remaining[lane, shard].add(member)
    readers = {}
    for (lane, shard), members in remaining.items():
        readers[lane, shard] = _read_members(index, shards[shard], sorted(members))

    held: dict[tuple[int, int], bytes] = {}
    for lane, shard, member in turns:
        while (shard, member) not in held:
            number, content = next(readers[lane, shard])
            held[shard, number] = content
        remaining[lane, shard].remove(member)
        if not remaining[lane, shard]:
            readers[lane, shard].close()
        yield held.pop((shard, member))


def _read_members(index: Index, shard: Shard, numbers: list[int]) -> Members:
    name = Path(shard.name).name
    try:
        # Opened here, since webdataset takes a path for a URL, and cannot start in the middle.
        with open_tar(index.folder / shard.name) as file:
            yield from _members_in(file, shard, numbers, index.is_foreign)
    except FileNotFoundError:
        raise WorkError(describe_damage([f"{name} is missing"])) from None
    except DAMAGE_ERRORS:
        raise WorkError(describe_damage([f"{name} does not match its checksum"])) from None


def _members_in(file: IO[bytes], shard: Shard, numbers: list[int], is_foreign: bool) -> Members:
    from webdataset.tariterators import tar_file_iterator  # it imports torch, which planning must not

    entries: Iterator[Json] = iter(())
    previous = -1
    for number in numbers:
        offset, length, crc = shard.members[number]
        content = None
        if number == previous + 1:
            content = _find_member(entries, length, crc, is_foreign)
        if content is None:
            # Some images are skipped, or the iterator has met the end of one of several tars joined with `cat`.
            file.seek(offset - tarfile.BLOCKSIZE)
            entries = tar_file_iterator(file, skip_meta=None)
            content = _find_member(entries, length, crc, is_foreign)
        if content is None:
            raise tarfile.ReadError("an image is not where the index says")
        yield number, content
        previous = number


def _find_member(entries: Iterator[Json], length: int, crc: int, is_foreign: bool) -> bytes | None:
    """Reads on to the entry with this length and CRC. Another tool's tar can have labels or masks on the way."""
    for entry in entries:
        checked = entry["fname"].encode(errors="replace") if is_foreign else entry["data"]
        if len(entry["data"]) == length and zlib.crc32(checked) == crc:
            return entry["data"]
    return None
