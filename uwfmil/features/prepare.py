"""Decodes each image once."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import DamagedFile, Json
from uwfmil.core.keys import stamp_of
from uwfmil.features.store import ArrayStore, Keep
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


def inspect_image(source: str, how: Images, store: ArrayStore | None = None, keep: Keep | None = None) -> Inspected:
    """The canvas is looked for on the store, and a new one is given to `keep`."""
    try:
        stamp = stamp_of(source)
        known = {"path": source, "stamp": stamp, "sha256": content_hash(Path(source))}
        if store and (found := _on_store(store, known)):
            return found
        try:
            canvas = load_canvas(Path(source), how)
        except Rejected as reason:
            return Inspected({**known, "rejected": str(reason)}, np.zeros(SIGNATURE, np.int8))
        changed = stamp_of(source) != stamp
    except OSError as error:
        raise unreadable_source(error) from None
    if changed:  # its pixels would be stored under the hash of other bytes
        raise WorkError("An image changed while it was being read; run the command again once copying has ended.")
    if keep:
        keep(known["sha256"], {"pixels": canvas.pixels, "signature": canvas.signature}, {"facts": canvas.facts})
    return Inspected({**canvas.facts, **known}, canvas.signature)


def _on_store(store: ArrayStore, known: Json) -> Inspected | None:
    try:
        arrays, about = store.read(known["sha256"])
    except DamagedFile:
        return None
    # The first release kept DICOM files of other modalities, and did not note burned-in text.
    is_current = "burned_in" in about["facts"] or not is_dicom(Path(known["path"]))
    return Inspected({**about["facts"], **known}, arrays["signature"]) if is_current else None


def read_pixels(store: ArrayStore, sha256: str) -> Array:
    return store.read(sha256, ("pixels",))[0]["pixels"]
