"""The flags that commands share. Like all of cli, it imports nothing heavy, so --help is quick."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from uwfmil.core.errors import InputError

if TYPE_CHECKING:
    from uwfmil.workflows.launch import Launch


def count_option(text: str, *names: str, limit: int = 1_000_000) -> Any:
    """A flag that takes a whole number from 1 to `limit`."""

    def count(typed: str | int) -> int:
        if not str(typed).isdecimal() or not str(typed).strip("0"):
            raise typer.BadParameter(f"{typed} is not a whole number of 1 or more")
        if len(str(typed)) > 20 or int(typed) > limit:
            raise typer.BadParameter(f"{typed} is over the limit of {limit:,}")
        return int(typed)

    return Option(*names, metavar="N", parser=count, help=text)


def name_option(text: str, *names: str) -> Any:
    return Option(*names, metavar="NAME", help=text)


def set_option(example: str) -> Any:
    return Option("--set", metavar="KEY=VALUE", help=f"Change a setting, like {example}. Repeatable.")


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    """The values of a repeated flag such as --map OLD=NEW."""
    values = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{flag} {text} needs an = in it; see --help.")
        values[name.strip()] = value.strip()
    return values


def given(**values: Any) -> dict[str, Any]:
    """Without the flags that were left out."""
    return {name: value for name, value in values.items() if value is not None}


def _comma_separated(text: str) -> list[str]:
    """A name with a comma in it is put in double quotes, as in a CSV file."""
    names = next(csv.reader(text.splitlines(), skipinitialspace=True), [""])
    return [name.strip() for name in names]


Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="Where networks run.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that --out named.")]
ProfileFile = Annotated[Path | None, Option(metavar="FILE", help="The cluster profile.", show_default="cluster.toml")]
StudyFile = Annotated[Path | None, Argument(metavar="STUDY", help="A study file (default: uwfmil.toml).")]
DataFlag = Annotated[str | None, Option("--data", metavar="DATA", help="A table, or class folders.")]
WeightsCopy = Annotated[str | None, Option(metavar="PATH", help="A copy on disk of the encoder's weights.")]
Workers = Annotated[int | None, count_option("Local workers (default: one a GPU or core).", limit=1024)]


@dataclass
class LaunchFlags:
    """Where a command's tasks run: here, or on Slurm."""

    slurm: Annotated[bool, Option("--slurm", help="Submit it to Slurm, and return.")] = False
    wait: Annotated[bool, Option("--wait", help="Follow the Slurm jobs to their end.")] = False
    profile: ProfileFile = None
    dry_run: Annotated[bool, Option("--dry-run", help="Show the tasks and sbatch scripts, and start nothing.")] = False

    def launch(self, device: str = "auto", workers: int | None = None) -> "Launch":
        from uwfmil.workflows.launch import Launch

        return Launch(**vars(self), device=device, workers=workers)


@dataclass
class ChoiceFlags:
    """Which of a sweep's models a command means."""

    dataset: Annotated[str | None, name_option("Which data set of the sweep.")] = None
    encoder: Annotated[str | None, name_option("Which encoder of the sweep.")] = None
    variant: Annotated[str | None, name_option("Which variant of the sweep.")] = None
    target: Annotated[str | None, name_option("Which target of the sweep.")] = None


@dataclass
class StudyFlags:
    """The flags by which sweep and train change a study."""

    encoder: Annotated[list[str] | None, name_option("A preset, timm:NAME, hf:REPO, file or run. Repeatable.")] = None
    weights: Annotated[list[str] | None, Option(metavar="ENCODER=PATH", help="A copy on disk. Repeatable.")] = None
    recipe: Annotated[
        Literal["paper", "strong", "best", "tuned"] | None, Option(help="How to fit (default: paper; for train, best).")
    ] = None
    referable: Annotated[str | None, Option(metavar="GRADE", help="Screen for this grade or above.")] = None
    sensitivity: Annotated[float | None, Option(metavar="SHARE", help="Set thresholds for this, like 0.9.")] = None
    specificity: Annotated[float | None, Option(metavar="SHARE", help="Or for this.")] = None
    changes: Annotated[list[str] | None, set_option("head.epochs=50")] = None

    def overrides(self, seeds: int | None = None) -> dict[str, Any]:
        """The study's settings that these flags change, by their dotted keys."""
        from uwfmil.core.config import merged, parse_assignments

        sweep = {
            "encoders": self.encoder,
            "recipe": self.recipe,
            "weights": pairs(self.weights, "--weights"),
            "seeds": list(range(seeds or 0)),
        }
        flagged: dict[str, Any] = {f"sweep.{name}": value for name, value in sweep.items() if value}
        if self.referable is not None:
            flagged["clinical.referable"] = self.referable
        if self.sensitivity is not None or self.specificity is not None:  # either replaces both of a study's
            flagged |= {"clinical.sensitivity": self.sensitivity, "clinical.specificity": self.specificity}
        return merged(parse_assignments(self.changes or ()), flagged)


@dataclass
class ImageFlags:
    """How a table's images and patients are found. Each field is named for its setting in [datasets.NAME]."""

    image_column: Annotated[str | None, name_option("The table's image column; {eye} in it reads both eyes.")] = None
    patient_column: Annotated[str | None, name_option("The table's patient column, or '' if there is none.")] = None
    patient_pattern: Annotated[str | None, Option(metavar="REGEX", help="The patient in a path: '^([^/]+)/'.")] = None
    image_root: Annotated[str | None, Option(metavar="DIR", help="Where the images are, if not by the table.")] = None
    sheet: Annotated[str | None, name_option("The workbook's sheet.")] = None
    any_extension: Annotated[bool | None, Option("--any-extension", help="Take a.png where a row says a.jpg.")] = None

    def settings(self, source: str | None) -> dict[str, Any]:
        """The flags that were given, as a study's [datasets.NAME] would have them."""
        values = given(**vars(self), source=source)
        if "map" in values:
            values["map"] = pairs(values["map"], "--map")
        if "classes" in values:
            values["classes"] = _comma_separated(values["classes"])
        return values


@dataclass
class LabelFlags(ImageFlags):
    """Those, and how one column of labels is read."""

    label_column: Annotated[str | None, name_option("The table's label column.")] = None
    time_column: Annotated[str | None, name_option("For survival: the time to the event, or to censoring.")] = None
    horizon: Annotated[float | None, Option(metavar="TIME", help="For survival: predict the event by then.")] = None
    map: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename or merge a label. Repeatable.")] = None
    drop: Annotated[list[str] | None, Option(metavar="LABEL", help="Leave a label's images out. Repeatable.")] = None


@dataclass
class SiteFlags(LabelFlags):
    """Those, and the other columns that scores are given by."""

    eye_column: Annotated[str | None, name_option("The table's eye column.")] = None
    visit_column: Annotated[str | None, name_option("The table's visit or date column, or '' for one visit.")] = None
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Also score by this column. Repeatable.")] = None


@dataclass
class CohortFlags(SiteFlags):
    """Those, and the targets and the split of a data set that is trained on."""

    targets: Annotated[list[str] | None, Option("--target", metavar="COLUMN", help="To predict. Repeatable.")] = None
    unit: Annotated[
        Literal["image", "eye", "patient"] | None, Option(help="What gets one prediction (default: image).")
    ] = None
    fold_column: Annotated[str | None, name_option("The table's column of given folds.")] = None
    split_column: Annotated[str | None, name_option("The table's column of train, val and test.")] = None
    classes: Annotated[str | None, Option(metavar="A,B", help="In order, lowest or negative first.")] = None
    task: Annotated[str | None, Option(metavar="KIND", help="The kind of target, like regression or survival.")] = None
    preset: Annotated[Literal["mmrdr", "deepdrid", "tumour"] | None, Option(help="A public data set's layout.")] = None
    folds: Annotated[int | None, count_option("Where the data has no split of its own (default: 5).")] = None
    group_repeats: Annotated[
        bool | None,
        Option("--group-repeats/--no-group-repeats", help="Keep an eye's repeats in one fold (the default)."),
    ] = None
    allow: Annotated[
        list[str] | None,
        Option(metavar="FAULT", help="Go on despite missing, overlap, conflicts or unidentified. Repeatable."),
    ] = None
    covariates: Annotated[
        list[str] | None,
        Option("--covariate", metavar="COLUMN", help="Test what the images add to this, like age. Repeatable."),
    ] = None
    categories: Annotated[
        list[str] | None,
        Option("--category", metavar="COLUMN", help="A covariate whose numbers are codes. Repeatable."),
    ] = None
    graders: Annotated[
        list[str] | None, Option("--grader", metavar="COLUMN", help="Another reader's labels, to compare. Repeatable.")
    ] = None
