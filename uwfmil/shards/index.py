"""index.json, which says what a shard set holds, and the checks that the tars still match it."""

import json
import tarfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import Json, read_json, write_json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, key_of, size_and_time
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted
from uwfmil.imaging.settings import Images
from uwfmil.shards import PRIVATE

INDEX = "index.json"
STATE_FOLDER = f"{PRIVATE}/state"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Shard:
    """The images of one split in one tar. Only another tool's tar can hold more than one split."""

    name: str  # of the tar. Another tool's has its whole path
    split: str
    count: int  # of images
    bytes: int
    sha256: str  # of the tar. For another tool's, a key of its headers
    stamp: str  # the tar's size and time
    members: list[list[int]]  # each image's offset, length and CRC-32. For another tool's, the CRC is of its name


@dataclass(frozen=True)
class Index:
    """A shard set: its folder, its shards, and the settings that made it."""

    folder: Path
    shards: list[Shard]
    about: Json

    def in_split(self, split: str) -> list[Shard]:
        return [shard for shard in self.shards if shard.split == split]

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.in_split(split))

    def describe_counts(self) -> str:
        return ", ".join(f"{self.count(split):,} {split}" for split in SPLITS)

    @property
    def key(self) -> str:
        """It names the content, and stays the same when the set is copied or moved."""
        return key_of([(Path(shard.name).name, shard.sha256) for shard in self.shards])

    @property
    def is_foreign(self) -> bool:
        """Whether another tool wrote the tars, whose images can then be of any size and format."""
        return bool(self.about.get("foreign"))

    @property
    def canvas(self) -> Images:
        """The settings that turn an image file into the pixels that pretraining crops."""
        return Images(**{name: value for name, value in self.about.items() if name in Images.model_fields})

    def write(self) -> None:
        content = {
            "counts": {split: self.count(split) for split in SPLITS},
            "about": self.about,
            "shards": [asdict(shard) for shard in self.shards],
        }
        write_json(self.folder / INDEX, content, "shards")


def has_own_index(folder: Path) -> bool:
    """Other tools write an index.json too."""
    try:
        return json.loads((folder / INDEX).read_bytes())["format"] == "shards"
    except (OSError, ValueError, LookupError, TypeError):
        return False


def is_own_set(folder: Path) -> bool:
    """Whether `uwfmil shard` wrote here. Tars that it has yet to index must not pass for another tool's."""
    return (folder / STATE_FOLDER).is_dir() or has_own_index(folder)


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).is_file():
        raise InputError(
            f"There is no {folder / INDEX}; make shards with `uwfmil shard IMAGES`, or name them with --shards."
        )
    content = read_json(folder / INDEX, "shards")
    shards = [Shard(**shard) for shard in content["shards"]]
    return Index(folder.absolute(), shards, content["about"])


def find_damage(index: Index, *, thorough: bool) -> list[str]:
    """A phrase for each damaged shard.

    Unless `thorough`, a tar with the size and time in the index is not read. Damage that keeps both is still caught,
    since each image's CRC is checked as it is streamed.
    """
    check = partial(_damage_of, index.folder, thorough)
    return [damage for damage in map_ahead(check, index.shards, min(8, cores())) if damage]


def _damage_of(folder: Path, thorough: bool, shard: Shard) -> str:
    path = folder / shard.name
    if not path.is_file():
        return f"{shard.name} is missing"
    size = path.stat().st_size
    if size != shard.bytes:
        return f"{shard.name} has {size:,} bytes and should have {shard.bytes:,}"
    if not thorough and size_and_time(path) == shard.stamp:
        return ""
    if hash_file(path) != shard.sha256:
        return f"{shard.name} does not match its checksum"
    if thorough:
        with tarfile.open(path) as tar:
            count = len(tar.getnames())
        if count != shard.count:
            return f"{shard.name} holds {count:,} images and should hold {shard.count:,}"
    return ""


def describe_damage(damage: list[str]) -> str:
    return f"Damaged shards: {listed(damage, 5)}; copy them again, or repeat `uwfmil shard`."


def verify_shards(folder: Path) -> str:
    """Reads every tar. Returns the line to print if all is well."""
    index = read_index(folder)
    damage = find_damage(index, thorough=True)
    if damage:
        raise WorkError(describe_damage(damage))
    images = sum(shard.count for shard in index.shards)
    return f"{folder}: {counted(len(index.shards), 'shard')} and {counted(images, 'image')} match the index."
