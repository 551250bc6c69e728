"""The one reader of shards. It streams them through webdataset, front to back."""

import gzip
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.shards.index import Index, Shard, damaged
from uwfmil.shards.order import Order

READ_BYTES = 1 << 20  # parallel file systems like large reads


def open_tar(path: Path, buffering: int = READ_BYTES) -> IO[bytes]:
    """Offsets are those of the plain tar, whether or not it is compressed."""
    file: Any = gzip.open(path) if path.suffix.lower() in (".gz", ".tgz") else path.open("rb", buffering)  # noqa: SIM115
    return file


def stream_images(index: Index, split: str, order: Order) -> Iterator[bytes]:
    """Each image of `order` in turn. One that a lane passes before its turn is held until then."""
    shards = index.of(split)
    firsts = np.cumsum([0, *(shard.count for shard in shards)])
    numbers = np.searchsorted(firsts, order.images, side="right") - 1
    turns = list(zip(order.lanes.tolist(), numbers.tolist(), (order.images - firsts[numbers]).tolist(), strict=True))
    wanted: dict[tuple[int, int], set[int]] = defaultdict(set)
    for lane, shard, place in turns:
        wanted[lane, shard].add(place)
    streams = {key: _members(index, shards[key[1]], sorted(places)) for key, places in wanted.items()}
    held: dict[tuple[int, int], bytes] = {}
    for lane, shard, place in turns:
        while (shard, place) not in held:
            passed, content = next(streams[lane, shard])
            held[shard, passed] = content
        wanted[lane, shard].remove(place)
        if not wanted[lane, shard]:
            streams[lane, shard].close()
        yield held.pop((shard, place))


def _members(index: Index, shard: Shard, places: list[int]) -> Generator[tuple[int, bytes], None, None]:
    from webdataset.tariterators import tar_file_iterator  # it imports torch, which planning is spared

    def is_member(entry: Json, length: int, crc: int) -> bool:
        marked = entry["fname"].encode(errors="replace") if index.is_foreign else entry["data"]
        return len(entry["data"]) == length and zlib.crc32(marked) == crc

    # Opened here, since webdataset takes a path for a URL, and cannot start in the middle.
    with open_tar(index.folder / shard.name) as file:
        file.seek(shard.members[places[0]][0] - tarfile.BLOCKSIZE)
        entries = tar_file_iterator(file, skip_meta=None)
        for place in places:
            _, length, crc = shard.members[place]
            try:
                content = next(entry["data"] for entry in entries if is_member(entry, length, crc))
            except (StopIteration, tarfile.TarError, EOFError):
                raise WorkError(damaged([f"{Path(shard.name).name} does not match its checksum"])) from None
            yield place, content
