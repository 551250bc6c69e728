"""The examples to predict."""

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.example import Example
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.workflows.predict.grouping import grouped_examples
from uwfmil.workflows.predict.inputs import Truth


def list_examples(listing: Listing, truth: Truth, card: ModelCard) -> list[Example]:
    """In the listing's order. The label is None where the truth is not known, and a missing file has no path."""
    images = [listing.example(entry, truth.labels.get(index)) for index, entry in enumerate(listing.entries)]
    if listing.spec.unit == "image":
        return images
    own_columns = card.labels.columns if card.labels else []
    return grouped_examples(listing, images, card.target, listing.spec.label_column or " ".join(own_columns))
