"""The examples to predict, and their canvases."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.commands.predict.grouping import grouped_examples
from uwfmil.commands.predict.inputs import Truth
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file
from uwfmil.core.machine import cores
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.reasons import NO_FILE, Reason, Rejected
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import LoadedExample
from uwfmil.mil.saved.model_file import ModelCard

MAX_DECODERS = 8  # threads


def list_examples(listing: Listing, truth: Truth, card: ModelCard) -> list[Example]:
    """In the listing's order. The label is None where the truth is not known, and a missing file has no path."""
    images = [listing.example(entry, truth.labels.get(index)) for index, entry in enumerate(listing.entries)]
    if listing.spec.unit == "image":
        return images
    own_columns = card.labels.columns if card.labels else []
    return grouped_examples(listing, images, card.target, listing.spec.label_column or " ".join(own_columns))


def load_examples(
    examples: Sequence[Example], settings: Images, rejected: dict[int, list[tuple[ImageFile, Reason]]]
) -> Iterator[LoadedExample]:
    """Those that have a usable image. The other images are put in `rejected`, by their example's row."""

    def load(image: ImageFile) -> Canvas | Reason:
        if not image.path:
            return NO_FILE
        path = Path(image.path)
        try:
            canvas = load_canvas(path, settings)
        except Rejected as rejection:
            return rejection.reason
        return canvas._replace(facts={**canvas.facts, "sha256": hash_file(path)})

    every_image = (image for example in examples for image in example.images)
    loaded = map_ahead(load, every_image, min(cores(), MAX_DECODERS))
    for row, example in enumerate(examples):
        images = []
        canvases = []
        for image, outcome in zip(example.images, islice(loaded, len(example.images)), strict=True):
            if isinstance(outcome, Reason):
                rejected.setdefault(row, []).append((image, outcome))
            else:
                images.append(image)
                canvases.append(outcome)
        if canvases:
            yield LoadedExample(row, example, images, canvases)
