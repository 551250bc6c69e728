"""A cohort: the examples of a labelled data set, as its table or folders give them, before any pixel is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from uwfmil.cohort.covariates.cells import Covariate, Values
from uwfmil.cohort.covariates.reading import values_of
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.graders import Readings
from uwfmil.cohort.settings import Dataset
from uwfmil.core.files import Json
from uwfmil.core.messages import counted
from uwfmil.imaging.reasons import Reason, Why
from uwfmil.targets.base import Label, Target
from uwfmil.targets.registry import TARGETS

LeftOut = tuple[str, str]  # an image's name, and the reason


class UsableImage(NamedTuple):
    """An image that could be decoded, with what was measured of it."""

    file: ImageFile
    facts: Json


@dataclass(frozen=True)
class Cohort:
    """The examples of one data set, with what is predicted of them and what was left out.

    A `row` in the methods below is an index into `examples`. With several targets, `task` and `classes` are empty:
    `by_target` then gives a cohort for each.
    """

    spec: Dataset
    classes: list[str]
    task: str  # the kind of target, by its name in TARGETS
    examples: list[Example]
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user, on how the data was read
    unlisted: list[str] = field(default_factory=list)  # image files that the table has no row for
    several_targets: dict[str, Json] = field(default_factory=dict)  # the task, classes and columns of each
    columns: list[str] = field(default_factory=list)  # that hold its labels, where they were named as targets
    left_out_patients: dict[str, str] = field(default_factory=dict)  # by the image's name
    training_spec: Json = field(default_factory=dict)  # where it pairs two data sets: the settings of the first
    readings: dict[str, Readings] = field(default_factory=dict)  # the graders' labels, by the target's name
    covariates: list[Covariate] = field(default_factory=list)  # the columns that models take beside the images
    horizon: float | None = None  # for a time to an event: the time by which its probability is given

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes).with_horizon(self.horizon)

    @property
    def unit(self) -> str:
        """What an example is of: an image, an eye or a patient."""
        return self.spec.unit

    @cached_property
    def images(self) -> list[ImageFile]:
        """Those of every example, end to end. What is measured of images is kept in this order."""
        return [image for example in self.examples for image in example.images]

    @cached_property
    def image_owners(self) -> list[int]:
        """For each of `images`, the row of its example."""
        return [row for row, example in enumerate(self.examples) for _ in example.images]

    def usable_images(self, facts: Sequence[Json]) -> list[list[UsableImage]]:
        """For each example, the images that its bag is made of. `facts` has an entry for each of `images`."""
        usable: list[list[UsableImage]] = [[] for _ in self.examples]
        for image, row, image_facts in zip(self.images, self.image_owners, facts, strict=True):
            if "rejected" not in image_facts:
                usable[row].append(UsableImage(image, image_facts))
        return usable

    @cached_property
    def by_target(self) -> dict[str, "Cohort"]:
        """A cohort for each target. All have every example, so that they share rows. A lone target has no name."""
        if not self.several_targets:
            return {"": self}
        return {name: self._for_target(name) for name in self.several_targets}

    @cached_property
    def covariate_values(self) -> list[Values]:
        """For each example."""
        return [values_of(example, self.covariates) for example in self.examples]

    def _for_target(self, name: str) -> "Cohort":
        examples = [example._replace(label=example.label[name]) for example in self.examples]
        reason = str(Reason(Why.DROPPED, f"no label for {name}"))
        unlabelled = [(image.name, reason) for example in examples if example.label is None for image in example.images]
        left_out = [*self.left_out, *unlabelled]
        return replace(self, examples=examples, left_out=left_out, several_targets={}, **self.several_targets[name])

    def labelled(self, rows: Iterable[int] | None = None) -> list[int]:
        """Those of the rows, or of all rows, that have a label."""
        if rows is None:
            rows = range(len(self.examples))
        return [row for row in rows if self.examples[row].label is not None]

    def labels(self, rows: Iterable[int] | None = None) -> list[Label]:
        return [self.examples[row].label for row in self.labelled(rows)]

    def patients(self, rows: Iterable[int]) -> set[str]:
        """The patients of these rows, as far as they are known."""
        return {self.examples[row].patient.casefold() for row in rows} - {""}

    def describe(self, rows: Sequence[int] | None = None) -> str:
        labels = self.labels(rows)
        return f"{counted(len(labels), self.unit)}, {self.target.describe(labels)}"

    def to_json(self) -> Json:
        """The stored form, which keys are made from. So it has nothing that would make a study look changed."""
        content: Json = {
            "spec": self.spec.model_dump(),
            "classes": self.classes,
            "task": self.task,
            "samples": [example.to_json() for example in self.examples],
            "left_out": self.left_out,
            "notes": self.notes,
            "unlisted": [],
        }
        optional = {
            "several": self.several_targets,
            "columns": self.columns,
            "left_out_patients": self.left_out_patients,
            "training_spec": self.training_spec,
            "horizon": self.horizon,
            "readings": self.readings,
            "covariates": [covariate.model_dump() for covariate in self.covariates],
        }
        return content | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_json(cls, content: Json) -> "Cohort":
        fields = dict(content)
        fields["spec"] = Dataset(**fields["spec"])
        fields["examples"] = [Example.from_json(values) for values in fields.pop("samples")]
        fields["several_targets"] = fields.pop("several", {})
        fields["covariates"] = [Covariate(**values) for values in fields.get("covariates", ())]
        return cls(**fields)
