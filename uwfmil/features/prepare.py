"""Decodes each image once."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.keys import stamp_of
from uwfmil.features.cache import Shelf
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.pixels import content_hash, is_dicom, unreadable_source
from uwfmil.imaging.reasons import Rejected
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.imaging.settings import Images


class Inspected(NamedTuple):
    facts: Json  # sha256, and either `rejected` or what the canvas says of itself
    signature: Array


class Manifest(NamedTuple):
    facts: list[Json]
    signatures: Array

    @classmethod
    def of(cls, images: Iterable[Inspected]) -> "Manifest":
        found = list(images)
        signatures = np.array([image.signature for image in found], np.int8).reshape(-1, SIGNATURE)
        return cls([image.facts for image in found], signatures)

    def write(self, path: Path) -> None:
        write_arrays(path, {"signatures": self.signatures}, {"facts": self.facts})

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Manifest":
        parts = [read_arrays(path) for path in paths]
        signatures = [arrays["signatures"] for arrays, _ in parts] or [np.zeros((0, SIGNATURE), np.int8)]
        return cls([fact for _, about in parts for fact in about["facts"]], np.concatenate(signatures))


def read_facts(paths: Sequence[Path]) -> list[Json]:
    return [fact for path in paths for fact in read_arrays(path, ())[1]["facts"]]


def inspect_image(source: str, how: Images, shelf: Shelf | None = None) -> Inspected:
    """With a shelf, the canvas is kept there, or found there."""
    try:
        stamp = stamp_of(source)
        known = {"path": source, "stamp": stamp, "sha256": content_hash(Path(source))}
        path = shelf.path(known["sha256"]) if shelf else None
        if path and is_whole(path):
            arrays, about = read_arrays(path, ("signature",))
            # The first release kept DICOM files of other modalities, and did not note burned-in text.
            if "burned_in" in about["facts"] or not is_dicom(Path(source)):
                return Inspected({**about["facts"], **known}, arrays["signature"])
        try:
            canvas = load_canvas(Path(source), how)
        except Rejected as reason:
            return Inspected({**known, "rejected": str(reason)}, np.zeros(SIGNATURE, np.int8))
        changed = stamp_of(source) != stamp
    except OSError as error:
        raise unreadable_source(error) from None
    if changed:  # its pixels would be stored under the hash of other bytes
        raise WorkError("An image changed while it was being read; run the command again once copying has ended.")
    if path:
        write_arrays(path, {"pixels": canvas.pixels, "signature": canvas.signature}, {"facts": canvas.facts})
    return Inspected({**canvas.facts, **known}, canvas.signature)


def read_pixels(shelf: Shelf, sha256: str) -> Array:
    return read_arrays(shelf.path(sha256), ("pixels",))[0]["pixels"]
