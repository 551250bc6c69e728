"""Indexes a WebDataset that another tool wrote, without decoding it. Nothing is written beside its tars."""

import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from braceexpand import braceexpand

from uwfmil.core.errors import InputError, listed
from uwfmil.core.iterables import grouped, map_ahead
from uwfmil.core.keys import key_of, size_and_time
from uwfmil.imaging.settings import Images
from uwfmil.shards.index import Index, Shard
from uwfmil.shards.split_names import member_split, tar_splits
from uwfmil.shards.stream import DAMAGE_ERRORS, open_tar

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "tif", "tiff", "webp", "bmp", "ppm", "pgm", "gif", "jp2", "avif", "dcm")
ANNOTATION_WORDS = {"mask", "seg", "segmentation", "label", "labels"}
VALIDATION_SHARE = 0.1
MAX_VALIDATION_IMAGES = 5000
SAMPLE_BYTES = 4096  # from the middle of each image, to tell it from another of the same name, size and time
READERS = 8  # threads, which mostly wait for the disk


class _ScannedTar(NamedTuple):
    """What the headers of one tar say."""

    shard: Shard  # with all of its images, and no split yet
    member_splits: list[str]  # as each image's own name says
    sample_crc: int


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if it is damaged. Told to read past zeros, tarfile would skip it in silence."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def find_tars(source: Path) -> list[Path]:
    """The tars of a folder, a file, or a pattern with braces or stars."""
    paths = [source]
    if not source.exists():
        paths = [Path(text) for text in braceexpand(str(source))]
    tars: list[Path] = []
    for path in paths:
        if path.is_dir():
            tars += sorted(filter(_is_tar, path.rglob("*")))
        elif path.is_file():
            tars.append(path)
        elif "*" in path.name:
            tars += sorted(filter(_is_tar, path.parent.glob(path.name)))
        elif path != source:
            raise InputError(f"There is no {path}, which --shards names; check the pattern's range.")
    return list(dict.fromkeys(path.absolute() for path in tars))


def _is_tar(path: Path) -> bool:
    return path.name.lower().endswith(TAR_SUFFIXES) and not path.name.startswith(".")


def index_foreign(tars: list[Path], canvas: Images, folder: Path) -> Index:
    """`folder` is where the index will be kept."""
    scans = list(map_ahead(_scan, tars, READERS))
    shards = _split_up(scans, tar_splits(tars))
    if not shards:
        raise InputError(
            f"{tars[0].parent} has no tar with an image in it; the extensions are {listed(IMAGE_EXTENSIONS, 20)}."
        )
    if not any(shard.split == "val" for shard in shards):
        shards = _with_validation(shards)
    samples = key_of([scan.sample_crc for scan in scans if scan.shard.count])
    return Index(folder.absolute(), shards, {"foreign": True, "samples": samples, **canvas.model_dump()})


def _scan(path: Path) -> _ScannedTar:
    try:
        files, sample_crc = _read_headers(path)
    except (*DAMAGE_ERRORS, OSError):
        raise InputError(
            f"{path} is cut short, cannot be read or is not a tar; copy it again, or leave it out."
        ) from None
    images = [file for file in files if _is_image(file.name)]
    members = []
    for image in images:
        name_crc = zlib.crc32(image.name.encode(errors="replace"))
        members.append([image.offset + tarfile.BLOCKSIZE, image.size, name_crc])
    shard = Shard(
        name=str(path),
        split="",
        count=len(members),
        bytes=path.stat().st_size,
        sha256=key_of(members, [file.mtime for file in files]),
        stamp=size_and_time(path),
        members=members,
    )
    return _ScannedTar(shard, [member_split(image.name) for image in images], sample_crc)


def _read_headers(path: Path) -> tuple[list[tarfile.TarInfo], int]:
    """The header of each file in the tar, and one CRC of a sample of each image."""
    files = []
    sample_crc = 0
    end_of_members = 0
    with (
        open_tar(path, SAMPLE_BYTES) as stream,
        # Blocks of zeros end a tar. Where tars were joined with `cat`, another follows.
        tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True, tarinfo=_StrictHeader) as tar,
    ):
        for header in tar:
            end_of_members = tar.offset
            if not header.isreg():
                continue
            files.append(header)
            if _is_image(header.name):
                start = max(0, header.size - SAMPLE_BYTES) // 2
                stream.seek(header.offset_data + start)
                sample_crc = zlib.crc32(stream.read(min(header.size, SAMPLE_BYTES)), sample_crc)
        if tar.offset == end_of_members:
            raise tarfile.ReadError("it was cut between two members, so no block of zeros ends it")
    return files, sample_crc


def _is_image(name: str) -> bool:
    """WebDataset names a member KEY.FIELD, as in `0001.jpg` or `0001.mask.png`."""
    key, _, field = PurePosixPath(name).name.lower().partition(".")
    extension = field.rpartition(".")[2]
    is_annotation = not ANNOTATION_WORDS.isdisjoint(re.split(r"[-_.]", field))
    return bool(key) and extension in IMAGE_EXTENSIONS and not is_annotation


def _split_up(scans: list[_ScannedTar], splits: list[str]) -> list[Shard]:
    """Gives each tar its split. Images in a training tar can still be held out by their own names."""
    pairs = list(zip(scans, splits, strict=True))
    # A folder that every image is in, like `dev/`, tells none of them apart.
    names_tell_apart = any("train" in scan.member_splits for scan, split in pairs if split == "train")
    shards = []
    for scan, split in pairs:
        member_splits = [split] * scan.shard.count
        if split == "train" and names_tell_apart:
            member_splits = scan.member_splits
        for name, members in grouped(zip(member_splits, scan.shard.members, strict=True)).items():
            shards.append(_part_of(scan.shard, name, members))
    return shards


def _with_validation(shards: list[Shard]) -> list[Shard]:
    """Holds out the last training images. They stay together, since a patient's images are often neighbours."""
    total = sum(shard.count for shard in shards if shard.split == "train")
    held_out = min(max(1, round(VALIDATION_SHARE * total)), MAX_VALIDATION_IMAGES)
    left_to_keep = total - held_out
    parts = []
    for shard in shards:
        if shard.split != "train":
            parts.append(shard)
            continue
        kept = min(left_to_keep, shard.count)
        left_to_keep -= kept
        parts.append(_part_of(shard, "train", shard.members[:kept]))
        parts.append(_part_of(shard, "val", shard.members[kept:]))
    return [part for part in parts if part.count]


def _part_of(shard: Shard, split: str, members: list[list[int]]) -> Shard:
    return replace(shard, split=split, count=len(members), members=members)
