"""index.json: what a shard set holds, and the checks that it still does."""

import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from uwfmil.core.ahead import map_ahead
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import Json, read_json, write_json
from uwfmil.core.keys import hash_file, key_of, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted

INDEX = "index.json"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    count: int
    bytes: int
    sha256: str
    stamp: str
    members: list[list[int]]  # offset, length and CRC-32 of each image, so that any one can be read alone


@dataclass(frozen=True)
class Index:
    folder: Path
    shards: list[Shard]
    about: Json

    def of(self, split: str) -> list[Shard]:
        return [shard for shard in self.shards if shard.split == split]

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.of(split))

    @property
    def key(self) -> str:
        return key_of([(shard.name, shard.sha256) for shard in self.shards])

    def write(self) -> None:
        content = {"counts": {split: self.count(split) for split in SPLITS}, "about": self.about}
        write_json(self.folder / INDEX, {**content, "shards": [asdict(shard) for shard in self.shards]}, "shards")


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).is_file():
        raise InputError(
            f"There is no {folder / INDEX}; make shards with `uwfmil shard IMAGES`, or name them with --shards."
        )
    content = read_json(folder / INDEX, "shards")
    return Index(folder.absolute(), [Shard(**shard) for shard in content["shards"]], content["about"])


def faults(index: Index, *, thorough: bool) -> list[str]:
    """Unless `thorough`, a shard whose size and time are as they were written is not read."""

    def fault(shard: Shard) -> str:
        path = index.folder / shard.name
        if not path.is_file():
            return f"{shard.name} is missing"
        if (size := path.stat().st_size) != shard.bytes:
            return f"{shard.name} has {size:,} bytes and should have {shard.bytes:,}"
        if (thorough or stamp_of(path) != shard.stamp) and hash_file(path) != shard.sha256:
            return f"{shard.name} does not match its checksum"
        if thorough and (found := _member_count(path)) != shard.count:
            return f"{shard.name} holds {found:,} images and should hold {shard.count:,}"
        return ""

    return [found for found in map_ahead(fault, index.shards, min(8, cores())) if found]


def _member_count(path: Path) -> int:
    import tarfile

    with tarfile.open(path) as tar:
        return len(tar.getnames())


def damaged(found: list[str]) -> str:
    return f"Damaged shards: {listed(found, 5)}; copy them again, or delete them and repeat `uwfmil shard`."


def read_member(path: Path, offset: int, length: int, crc: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        content = os.pread(file.fileno(), length, offset)
    if zlib.crc32(content) != crc:
        raise WorkError(damaged([f"{path.name} does not match its checksum"]))
    return content


def verify_shards(folder: Path) -> str:
    index = read_index(folder)
    if found := faults(index, thorough=True):
        raise WorkError(damaged(found))
    images = counted(sum(map(index.count, SPLITS)), "image")
    return f"{folder}: {counted(len(index.shards), 'shard')} and {images} match the index."
