"""Writes one shard: a WebDataset tar of images under generated keys, with nothing else from their files."""

import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import atomic_write
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, size_and_time
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.matching import SignatureIndex
from uwfmil.imaging.pixels import unreadable_source
from uwfmil.imaging.reasons import Reason, Rejected, Why
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.shards.codec import SUFFIXES, compress
from uwfmil.shards.index import Shard
from uwfmil.shards.settings import Sharding

COMPARED_AT_ONCE = 64  # each comparison reads every excluded signature


class PackedShard(NamedTuple):
    """A written shard, and what became of each of its sources."""

    shard: Shard
    keys: list[str]  # for each source: its key in the tar, or empty
    reasons: list[str]  # for each source: why it was left out, or empty
    signatures: Array  # [stored images, SIGNATURE]


class _Member(NamedTuple):
    """A source as it would be stored, or the reason to leave it out."""

    content: bytes = b""
    signature: Array = np.zeros(SIGNATURE, np.int8)
    reason: str = ""


def pack_shard(
    path: Path, sources: Sequence[str], settings: Sharding, excluded: Array, stop: Stop, pillow_png: bool = False
) -> PackedShard:
    """`path` has the shard's stem, like train-000000. `excluded` has the signatures of eyes that must stay out."""
    from webdataset import TarWriter  # it imports torch, which planning must not

    converted = map_ahead(partial(_convert, settings, pillow_png), sources, cores())
    keys = []
    reasons = []
    signatures = []
    members: list[list[int]] = []
    with (
        atomic_write(path, durable=True) as draft,
        draft.open("wb") as file,
        # With no time or owner in it, a shard that is packed again has the same bytes.
        TarWriter(file, user="", group="", mode=0o644, encoder=False, mtime=0) as tar,
    ):
        for member in _without_excluded(converted, excluded):
            stop.check()
            reasons.append(member.reason)
            if member.reason:
                keys.append("")
                continue
            key = f"{path.stem}-{len(members):06}"
            offset = tar.tarstream.offset + tarfile.BLOCKSIZE  # the content follows a header of one block
            tar.write({"__key__": key, SUFFIXES[settings.format]: member.content})
            keys.append(key)
            signatures.append(member.signature)
            members.append([offset, len(member.content), zlib.crc32(member.content)])

    shard = Shard(
        name=f"{path.stem}.tar",
        split=path.stem.partition("-")[0],
        count=len(members),
        bytes=path.stat().st_size,
        sha256=hash_file(path),
        stamp=size_and_time(path),
        members=members,
    )
    return PackedShard(shard, keys, reasons, np.array(signatures, np.int8).reshape(-1, SIGNATURE))


def _convert(settings: Sharding, pillow_png: bool, source: str) -> _Member:
    try:
        canvas = load_canvas(Path(source), settings.canvas())
    except Rejected as reason:
        return _Member(reason=str(reason))
    except OSError as error:
        raise unreadable_source(error) from None
    if not canvas.is_shareable:
        return _Member(reason=str(Reason(Why.SET_ASIDE, "its header says that patient details are burned in")))
    return _Member(compress(canvas.pixels, settings, pillow_png), canvas.signature)


def _without_excluded(members: Iterator[_Member], excluded: Array) -> Iterator[_Member]:
    look_alike = _Member(reason=str(Reason(Why.EXCLUDED, "looks like an image of a labelled cohort")))
    index = SignatureIndex(excluded)
    while batch := list(islice(members, COMPARED_AT_ONCE)):
        signatures = np.array([member.signature for member in batch])
        for member, is_excluded in zip(batch, index.holds(signatures), strict=True):
            yield look_alike if is_excluded else member
