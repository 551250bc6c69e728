"""Decodes each image once, keeps its canvas in the cache, and lists what was found."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.files import DamagedFile, Json
from uwfmil.core.keys import stamp_of
from uwfmil.features.store import ArrayStore, Keep
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.pixels import changed_source, content_hash, is_dicom, unreadable_source
from uwfmil.imaging.reasons import Rejected
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.imaging.settings import Images
from uwfmil.migrations.prepared_images import dicom_header_was_checked


class Inspected(NamedTuple):
    """What is known of one image file once it has been read."""

    facts: Json  # path, stamp and sha256; and either `rejected` with the reason, or the canvas's facts
    signature: Array


class Manifest(NamedTuple):
    """The facts and signatures of many images, in one order."""

    facts: list[Json]
    signatures: Array  # [images, SIGNATURE]

    @classmethod
    def of(cls, images: Iterable[Inspected]) -> "Manifest":
        facts = []
        signatures = []
        for image in images:
            facts.append(image.facts)
            signatures.append(image.signature)
        return cls(facts, np.array(signatures, np.int8).reshape(-1, SIGNATURE))

    def write(self, path: Path) -> None:
        write_arrays(path, {"signatures": self.signatures}, {"facts": self.facts})

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Manifest":
        """Several files, joined."""
        facts = []
        signatures = [np.zeros((0, SIGNATURE), np.int8)]
        for path in paths:
            arrays, about = read_arrays(path)
            facts += about["facts"]
            signatures.append(arrays["signatures"])
        return cls(facts, np.concatenate(signatures))


def read_facts(paths: Sequence[Path]) -> list[Json]:
    """Of several manifests, without reading their signatures."""
    facts = []
    for path in paths:
        _, about = read_arrays(path, ())
        facts += about["facts"]
    return facts


def inspect_image(
    source: str, settings: Images, store: ArrayStore | None = None, keep: Keep | None = None
) -> Inspected:
    """The canvas is looked for in `store` first, and a new one is given to `keep`."""
    try:
        stamp = stamp_of(source)
        file_facts = {"path": source, "stamp": stamp, "sha256": content_hash(Path(source))}
        cached = stored_canvas(store, file_facts["sha256"], Path(source)) if store else None
        if cached:
            return Inspected({**cached.facts, **file_facts}, cached.signature)
        try:
            canvas = load_canvas(Path(source), settings)
        except Rejected as reason:
            return Inspected({**file_facts, "rejected": str(reason)}, np.zeros(SIGNATURE, np.int8))
        has_changed = stamp_of(source) != stamp
    except OSError as error:
        raise unreadable_source(error) from None
    if has_changed:  # its pixels would be stored under the hash of other bytes
        raise changed_source()
    if keep:
        keep(file_facts["sha256"], {"pixels": canvas.pixels, "signature": canvas.signature}, {"facts": canvas.facts})
    return Inspected({**canvas.facts, **file_facts}, canvas.signature)


def stored_canvas(store: ArrayStore, sha256: str, source: Path) -> Canvas | None:
    """None if the store lacks it, or holds one that cannot be trusted. `sha256` is that of the file `source`."""
    try:
        arrays, about = store.read(sha256)
    except DamagedFile:
        return None
    if not dicom_header_was_checked(about["facts"]) and is_dicom(source):
        return None
    return Canvas(arrays["pixels"], arrays["signature"], about["facts"])


def read_pixels(store: ArrayStore, sha256: str) -> Array:
    arrays, _ = store.read(sha256, ("pixels",))
    return arrays["pixels"]
