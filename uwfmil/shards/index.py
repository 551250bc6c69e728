"""index.json: what a shard set holds, and the checks that it still does."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import Json, read_json, write_json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, key_of, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted
from uwfmil.imaging.settings import Images
from uwfmil.shards import PRIVATE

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
    members: list[list[int]]  # offset, length and CRC-32 of each image (in a foreign shard, of its name)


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
        return key_of([(Path(shard.name).name, shard.sha256) for shard in self.shards])

    @property
    def is_foreign(self) -> bool:
        """Whether another tool wrote the tars, whose images can then be of any size and format."""
        return bool(self.about.get("foreign"))

    @property
    def canvas(self) -> Images:
        """How an image file becomes what pretraining crops."""
        return Images(**{name: value for name, value in self.about.items() if name in Images.model_fields})

    def write(self) -> None:
        content = {"counts": {split: self.count(split) for split in SPLITS}, "about": self.about}
        write_json(self.folder / INDEX, {**content, "shards": [asdict(shard) for shard in self.shards]}, "shards")


def is_own_set(folder: Path) -> bool:
    """Whole or not: tars that `uwfmil shard` has yet to index must not pass for another tool's."""
    if (folder / PRIVATE / "state").is_dir():
        return True
    try:
        return json.loads((folder / INDEX).read_bytes())["format"] == "shards"
    except (OSError, ValueError, LookupError, TypeError):  # other tools have their own index.json
        return False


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


def verify_shards(folder: Path) -> str:
    index = read_index(folder)
    if found := faults(index, thorough=True):
        raise WorkError(damaged(found))
    images = counted(sum(map(index.count, SPLITS)), "image")
    return f"{folder}: {counted(len(index.shards), 'shard')} and {images} match the index."
