"""Writes one shard: a WebDataset tar of images under generated keys, with nothing else from their files."""

import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import atomic_write
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.pixels import unreadable_source
from uwfmil.imaging.reasons import Reason, Rejected, Why
from uwfmil.imaging.repeats import SIGNATURE, found_among
from uwfmil.shards.codec import SUFFIXES, compressed
from uwfmil.shards.index import Shard
from uwfmil.shards.settings import Sharding

Converted = tuple[bytes, Array] | str  # an image and its signature, or the reason to leave it out


class Packed(NamedTuple):
    shard: Shard
    keys: list[str]  # for each source: its key, or empty
    reasons: list[str]  # for each source: why it was left out, or empty
    signatures: Array  # of those stored


def pack_shard(
    path: Path, sources: Sequence[str], settings: Sharding, excluded: Array, stop: Stop, first_format: bool = False
) -> Packed:
    """`excluded` holds the signatures of eyes that must stay out."""
    from webdataset import TarWriter  # it imports torch, which planning is spared

    images = settings.canvas()

    def convert(source: str) -> Converted:
        try:
            canvas = load_canvas(Path(source), images)
        except Rejected as reason:
            return str(reason)
        except OSError as error:
            raise unreadable_source(error) from None
        if not canvas.is_shareable:
            return str(Reason(Why.SET_ASIDE, "its header says that patient details are burned in"))
        return compressed(canvas.pixels, settings, first_format), canvas.signature

    keys, reasons, signatures = [], [], []
    members: list[list[int]] = []
    with (
        atomic_write(path, durable=True) as draft,
        draft.open("wb") as file,
        # With no time or owner in it, a shard that is packed again has the same bytes.
        TarWriter(file, user="", group="", mode=0o644, encoder=False, mtime=0) as tar,
    ):
        for result in _without(excluded, map_ahead(convert, sources, cores())):
            stop.check()
            reasons.append(result if isinstance(result, str) else "")
            keys.append("" if isinstance(result, str) else f"{path.stem}-{len(members):06}")
            if not isinstance(result, str):
                content, signature = result
                members.append([tar.tarstream.offset + tarfile.BLOCKSIZE, len(content), zlib.crc32(content)])
                tar.write({"__key__": keys[-1], SUFFIXES[settings.format]: content})
                signatures.append(signature)
    split = path.name.partition("-")[0]
    shard = Shard(path.name, split, len(members), path.stat().st_size, hash_file(path), stamp_of(path), members)
    return Packed(shard, keys, reasons, np.array(signatures, np.int8).reshape(-1, SIGNATURE))


def _without(excluded: Array, results: Iterator[Converted]) -> Iterator[Converted]:
    """In batches, since each comparison reads every excluded signature."""
    while batch := list(islice(results, 64)):
        signatures = np.array([np.zeros(SIGNATURE) if isinstance(item, str) else item[1] for item in batch])
        for item, found in zip(batch, found_among(signatures, excluded), strict=True):
            yield str(Reason(Why.EXCLUDED, "looks like an image of a labelled cohort")) if found else item
