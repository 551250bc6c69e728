"""An index for a WebDataset that another tool wrote, made from its tars' headers. Nothing is written beside them."""

import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

from braceexpand import braceexpand

from uwfmil.core.errors import InputError, listed
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import key_of, stamp_of
from uwfmil.imaging.settings import Images
from uwfmil.shards.index import Index, Shard
from uwfmil.shards.stream import open_tar

TARS = (".tar", ".tar.gz", ".tgz")
EXTENSIONS = ("jpg", "jpeg", "png", "tif", "tiff", "webp", "bmp", "ppm", "pgm", "gif", "jp2", "avif", "dcm")
SPLIT_WORDS = {"val": "val", "valid": "val", "validation": "val", "test": "test"}
ANNOTATIONS = {"mask", "seg", "segmentation", "label", "labels"}
VALIDATION_SHARE, MOST_VALIDATION = 0.1, 5000
READERS = 8  # reading headers is all waiting


def find_tars(source: Path) -> list[Path]:
    """Of a folder, a file, or a pattern with braces or stars."""
    found: list[Path] = []
    for path in [source] if source.exists() else map(Path, braceexpand(str(source))):
        if path.is_dir():
            found += sorted(each for each in path.rglob("*") if _is_tar(each))
        elif path.is_file():
            found.append(path)
        elif "*" in path.name:
            found += sorted(each for each in path.parent.glob(path.name) if _is_tar(each))
        elif path != source:
            raise InputError(f"There is no {path}, which --shards names; check the pattern's range.")
    return list(dict.fromkeys(path.absolute() for path in found))


def _is_tar(path: Path) -> bool:
    return path.name.lower().endswith(TARS) and not path.name.startswith(".")


def index_foreign(tars: list[Path], canvas: Images, folder: Path) -> Index:
    """`folder` is where the index will be kept."""
    shards = [shard for shard in map_ahead(_scanned, tars, READERS) if shard.count]
    if not shards:
        raise InputError(
            f"{tars[0].parent} has no tar with an image in it; the extensions are {listed(EXTENSIONS, 20)}."
        )
    if not any(shard.split == "val" for shard in shards):
        shards = _with_validation(shards)
    return Index(folder.absolute(), shards, {"foreign": True, **canvas.model_dump()})


def _scanned(path: Path) -> Shard:
    try:
        with open_tar(path, buffering=0) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            files = [member for member in tar if member.isreg()]
            file.seek(tar.offset)
            # A tar that was cut between two members reads short, with no error.
            is_whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is cut short, cannot be read or is not a tar; copy it again, or leave it out.")
    members = [
        [member.offset + tarfile.BLOCKSIZE, member.size, zlib.crc32(member.name.encode(errors="replace"))]
        for member in files
        if _is_image(member.name)
    ]
    headers = key_of(members, [member.mtime for member in files])
    return Shard(str(path), _split_of(path), len(members), path.stat().st_size, headers, stamp_of(path), members)


def _is_image(name: str) -> bool:
    key, *fields = PurePosixPath(name).name.lower().split(".")
    words = {word for field in fields for word in re.split(r"[-_]", field)}
    return bool(key and fields) and fields[-1] in EXTENSIONS and not words & ANNOTATIONS


def _split_of(path: Path) -> str:
    """As a word of its name says, or else its folder's whole name."""
    words = re.findall(r"[a-z]+", path.name.lower())
    if "train" in words:
        return "train"
    return next((SPLIT_WORDS[word] for word in [*words, path.parent.name.lower()] if word in SPLIT_WORDS), "train")


def _with_validation(shards: list[Shard]) -> list[Shard]:
    """The last images are held out. Neighbours stay together, as a patient's images are likely to be neighbours."""
    total = sum(shard.count for shard in shards if shard.split == "train")
    left = total - min(max(1, round(VALIDATION_SHARE * total)), MOST_VALIDATION)
    result = []
    for shard in shards:
        if shard.split != "train":
            result.append(shard)
            continue
        kept, held = shard.members[:left], shard.members[left:]
        left -= len(kept)
        result += [replace(shard, count=len(kept), members=kept)]
        result += [replace(shard, split="val", count=len(held), members=held)]
    return [shard for shard in result if shard.count]
