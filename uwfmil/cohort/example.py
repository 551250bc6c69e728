"""An example: the thing that gets one prediction."""

from typing import Any, NamedTuple

from uwfmil.targets.base import Label


class ImageFile(NamedTuple):
    """One photograph on disk."""

    name: str  # as the table or the folder spells it
    path: str
    first_path: str = ""  # where a sweep first saw it, if it has moved since


class Example(NamedTuple):
    """The images that get one prediction, with their label, their patient and what else the table says of them."""

    images: tuple[ImageFile, ...]
    label: Label  # with several targets, a dict of them by name; None where a target has no label for it
    patient: str = ""
    covariates: dict[str, str] = {}  # the table's other columns, such as age or camera
    split: str = ""  # the part of a given split that it is in
    row: int = 0  # of the table, for messages
    order: str = ""  # what splits are drawn from: the same however the table spells the path, wherever the data is

    @property
    def name(self) -> str:
        return " + ".join(image.name for image in self.images)

    @property
    def image(self) -> ImageFile:
        """Its only image, for code that can handle no more. It fails on an example that has several."""
        (only,) = self.images
        return only

    def at_first_paths(self) -> "Example":
        """The same example, with each image that has moved back at the path where a sweep first saw it."""
        if not any(image.first_path for image in self.images):
            return self
        images = (ImageFile(image.name, image.first_path or image.path) for image in self.images)
        return self._replace(images=tuple(images))

    def to_json(self) -> list[Any]:
        """A list, not a table: a cohort stores 100,000 of these."""
        name, path, first_path = self.image
        values = [name, path, self.order, self.row, self.label, self.patient, self.split, self.covariates]
        if first_path:
            values.append(first_path)
        return values

    @classmethod
    def from_json(cls, values: list[Any]) -> "Example":
        name, path, order, row, label, patient, split, covariates, *first_path = values
        return cls((ImageFile(name, path, *first_path),), label, patient, covariates, split, row, order)
