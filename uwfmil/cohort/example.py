"""An example: the thing that gets one prediction."""

from typing import Any, NamedTuple

from uwfmil.cohort.eyes import side_of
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
    eye: str = ""  # left or right, or the table's own code such as 0 or 1. Empty if unknown, and for a whole patient
    visit: str | None = ""  # empty for a patient's only visit, and None where it cannot be known
    image_covariates: tuple[dict[str, str], ...] = ()  # each image's own, where they differ

    @property
    def name(self) -> str:
        return " + ".join(image.name for image in self.images)

    @property
    def image(self) -> ImageFile:
        """Its only image, for code that can handle no more. It fails on an example that has several."""
        (only,) = self.images
        return only

    def cells(self, column: str) -> list[str]:
        """What the table says of each of its images in one of the covariates' columns."""
        each_image = self.image_covariates or [self.covariates] * len(self.images)
        return [covariates.get(column, "") for covariates in each_image]

    def at_first_paths(self) -> "Example":
        """The same example, with each image that has moved back at the path where a sweep first saw it."""
        if not any(image.first_path for image in self.images):
            return self
        images = (ImageFile(image.name, image.first_path or image.path) for image in self.images)
        return self._replace(images=tuple(images))

    def to_json(self) -> list[Any]:
        """A list, not a table: a cohort stores 100,000 of these. What few of them have comes last, in a table."""
        name, path, first_path = self.images[0]
        values = [name, path, self.order, self.row, self.label, self.patient, self.split, self.covariates]
        if first_path:
            values.append(first_path)
        extras: dict[str, Any] = {}
        if len(self.images) > 1:
            extras["more_images"] = [list(image) for image in self.images[1:]]
        if self.image_covariates:
            extras["image_covariates"] = list(self.image_covariates)
        if self.eye != side_of(self.covariates.get("eye", "")):
            extras["eye"] = self.eye
        if self.visit != "":
            extras["visit"] = self.visit
        if extras:
            values.append(extras)
        return values

    @classmethod
    def from_json(cls, values: list[Any]) -> "Example":
        name, path, order, row, label, patient, split, covariates, *rest = values
        extras = rest.pop() if rest and isinstance(rest[-1], dict) else {}
        more_images = [ImageFile(*image) for image in extras.get("more_images", ())]
        return cls(
            images=(ImageFile(name, path, *rest), *more_images),
            label=label,
            patient=patient,
            covariates=covariates,
            split=split,
            row=row,
            order=order,
            eye=extras.get("eye", side_of(covariates.get("eye", ""))),
            visit=extras.get("visit", ""),
            image_covariates=tuple(extras.get("image_covariates", ())),
        )
