"""The commands that act on a set of images: `check` and `shard`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from uwfmil.cli.options import CohortFlags, ImageFlags, LaunchFlags, Out, Workers, given, name_option, set_option
from uwfmil.cli.printing import text_table
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted, say

MAX_LINES = 10  # of each list that `check` prints
DEFAULT_SHEET = Path("runs/check/contact-sheet.png")


def check(
    data: Annotated[str, Argument(metavar="DATA", help="A table, a folder of class folders, or a study file.")],
    flags: CohortFlags,
    dataset: Annotated[str | None, name_option("Which data set of a study file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every finding as JSON, and draw nothing.")] = False,
    shards: Annotated[list[Path] | None, Option(metavar="DIR", help="Look for overlap with these shards.")] = None,
    contact_sheet: Annotated[
        Path | None, Option(metavar="FILE", help=f"Where to draw (default: {DEFAULT_SHEET}).")
    ] = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
) -> int:
    """Say what a data set holds, and what is wrong with it.

    uwfmil check grades.xlsx --label-column "DR grade" --patient-column MRN
    """
    from uwfmil.commands.check import check_data
    from uwfmil.core.config import parse_assignments
    from uwfmil.workflows.sweep.study_file import load_study

    assignments = parse_assignments(changes or ())
    if data.lower().endswith(".toml"):
        study, _ = load_study(Path(data), flags.settings(None), assignments)
    else:
        study, _ = load_study(None, flags.settings(data), assignments)
    names = [name for name, spec in study.datasets.items() if spec.source]
    if not dataset and len(names) == 1:
        dataset = names[0]
    if dataset is None or dataset not in names:
        raise InputError(f"The study has the data sets {listed(names)}; choose one with --dataset.")

    if not contact_sheet and not as_json:
        contact_sheet = DEFAULT_SHEET
    with _drafting_sheet(contact_sheet) as draft:
        found = check_data(dataset, study.datasets[dataset], study.images, shards or (), draft)

    print(json.dumps(found, indent=2) if as_json else _describe(found))
    if contact_sheet:
        say(f"Examples of each class are in {contact_sheet}.")
    for problem in found["problems"]:
        say(f"uwfmil: {problem}")
    return 2 if found["problems"] else 0


@contextmanager
def _drafting_sheet(sheet: Path | None) -> Iterator[Path | None]:
    """Yields where to draw. The drawing then takes the place of an earlier contact sheet, and of nothing else."""
    from uwfmil.cohort.folders import OUTPUT_MARK, make_picture_folder
    from uwfmil.core.ownership import OwnFiles

    def is_in_our_own_folder(path: Path) -> bool:
        return path == DEFAULT_SHEET and (path.parent / OUTPUT_MARK).exists()

    if sheet is None:
        yield None
        return
    if sheet == DEFAULT_SHEET:
        make_picture_folder(sheet.parent)
    own = OwnFiles(sheet.parent, is_in_our_own_folder, "--contact-sheet")
    own.require_replaceable([sheet.name])
    with own.writing() as drafts:
        yield drafts / sheet.name


def _describe(found: dict[str, Any]) -> str:
    """`check`'s findings, for a terminal."""
    patients = f" of {counted(found['patients'], 'patient')}" if found["patients"] else ", with no patient ids"
    lines = [f"{counted(found['images'], 'usable image')}{patients}."]
    if found["unit"] != "image":
        lines.append(
            f"They make {counted(found['examples'], 'example')}, by {found['unit']}. The counts below are of those."
        )
    lines.append(f"Split: {found['split']}.")
    targets = found["targets"] or {"The task": found}
    for name, target in targets.items():
        heading = f"{name} is {target['summary']}. {target['advice']}".rstrip()
        lines += ["", heading, "", _table_of_counts(target, found["unit"])]
    lines += _section("Left out", [f"{row['image']}: {row['reason']}" for row in found["rejected"]])
    lines += _section("Files with no row", found["unlisted"])
    lines += _section("One image under two labels", [", ".join(group) for group in found["conflicts"]])
    lines += _section("Copies and repeats of one eye", [", ".join(group) for group in found["duplicates"]])
    lines += _section("Also in the pretraining set", found["in_pretraining"])
    for note in found["notes"]:
        lines += ["", note]
    return "\n".join(lines)


def _table_of_counts(target: dict[str, Any], unit: str) -> str:
    """The examples of each class: in all, and in each part of the first fold."""
    parts = target["folds"][0] if target["folds"] else {}
    fold = " (fold 0)" if len(target["folds"]) > 1 else ""
    header = ["Class", f"{unit.capitalize()}s", *(f"{part}{fold}" for part in parts)]
    columns = [target, *parts.values()]
    rows = []
    for name in target["classes"]:
        rows.append([name, *(column["classes"][name] for column in columns)])
    if not rows:
        rows.append([f"({unit}s)", target["examples"], *(target["sizes"][0][part] for part in parts)])
    if target["patients"]:
        rows.append(["(patients)", *(column["patients"] for column in columns)])
    return text_table(header, rows)


def _section(title: str, items: Sequence[str]) -> list[str]:
    if not items:
        return []
    lines = ["", f"{title} ({len(items):,})"]
    lines += [f"  {item}" for item in items[:MAX_LINES]]
    if len(items) > MAX_LINES:
        lines.append(f"  and {len(items) - MAX_LINES:,} more, which --json lists")
    return lines


def shard(
    flags: ImageFlags,
    where: LaunchFlags,
    data: Annotated[str | None, Argument(metavar="IMAGES", help="A folder or a table.")] = None,
    exclude: Annotated[list[Path] | None, Option(metavar="DATA...", help="Cohorts or studies to keep out.")] = None,
    format: Annotated[Literal["png", "jpeg"] | None, Option(help="png is lossless (default); jpeg is faster.")] = None,
    verify: Annotated[bool, Option("--verify", help="Check the shards' counts and checksums.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace shards of other or lost images, or other settings.")
    ] = False,
    changes: Annotated[list[str] | None, set_option("max_rejected=0.2")] = None,
    out: Out = Path("shards"),
    workers: Workers = None,
) -> None:
    """Pack unlabelled images into WebDataset shards.

    uwfmil shard /data/optomap --exclude uwfmil.toml
    """
    from uwfmil.core.config import nested, parse_assignments, validated
    from uwfmil.shards.index import INDEX, verify_shards
    from uwfmil.shards.settings import Sharding
    from uwfmil.workflows.shard.plan import make_shards

    if verify:
        # IMAGES can name the shards themselves. With no shards yet, they are made first.
        if data is None or Path(data, INDEX).is_file():
            print(verify_shards(Path(data or out)))
            return
        if (out / INDEX).is_file():
            print(verify_shards(out))
            return
    if data is None:
        raise InputError("There is nothing to shard; give a folder or a table of images.")

    settings = validated(Sharding, nested(parse_assignments(changes or ()) | given(format=format)), "Settings")
    has_ended = make_shards(
        flags.settings(data), exclude or (), settings, out, where.launch(workers=workers), overwrite
    )
    if has_ended:
        _show_shards(out)
    if has_ended and verify:
        print(verify_shards(out))


def _show_shards(out: Path) -> None:
    from uwfmil.shards import PRIVATE
    from uwfmil.shards.index import read_index
    from uwfmil.shards.sources import LEFT_OUT, SOURCE_MAP

    index = read_index(out)
    unit = "patient" if index.about["by_patient"] else "image, since no patient ids were given"
    print(f"{out}: {index.describe_counts()}, split by {unit}.")
    if index.about["left_out"]:
        say(f"Left out: {index.about['left_out']}; see {out / PRIVATE / LEFT_OUT}.")
    say(f"{out / PRIVATE / SOURCE_MAP} maps keys back to files. Leave {PRIVATE}/ behind when you share the shards.")
