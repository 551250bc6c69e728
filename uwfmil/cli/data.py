"""The commands that act on a set of images."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from uwfmil.cli.options import CohortFlags, ImageFlags, LaunchFlags, Out, Workers, given, name_option, set_option
from uwfmil.cli.printing import text_table
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted, say

MOST_LINES = 10
SHEET = Path("runs/check/contact-sheet.png")


def check(
    data: Annotated[str, Argument(metavar="DATA", help="A table, a folder of class folders, or a study file.")],
    flags: CohortFlags,
    dataset: Annotated[str | None, name_option("Which data set of a study file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every finding as JSON, and draw nothing.")] = False,
    shards: Annotated[list[Path] | None, Option(metavar="DIR", help="Look for overlap with these shards.")] = None,
    contact_sheet: Annotated[Path | None, Option(metavar="FILE", help=f"Where to draw (default: {SHEET}).")] = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
) -> int:
    """Say what a data set holds, and what is wrong with it.

    uwfmil check grades.xlsx --label-column "DR grade" --patient-column MRN
    """
    from uwfmil.cohort.folders import make_picture_folder
    from uwfmil.commands.check import check_data
    from uwfmil.core.config import parse_assignments
    from uwfmil.workflows.sweep.definition import load_study

    path = Path(data) if data.lower().endswith(".toml") else None
    study, _ = load_study(path, flags.settings(None if path else data), parse_assignments(changes or ()))
    real = [name for name, spec in study.datasets.items() if spec.source]
    if (name := dataset or (real[0] if len(real) == 1 else None)) not in real:
        raise InputError(f"The study has the data sets {listed(real)}; choose one with --dataset.")
    if (sheet := contact_sheet or (None if as_json else SHEET)) == SHEET:
        make_picture_folder(SHEET.parent)
    found = check_data(name, study.datasets[name], study.images, shards or (), sheet)
    print(json.dumps(found, indent=2) if as_json else _describe(found))
    if sheet:
        say(f"Examples of each class are in {sheet}.")
    for problem in found["problems"]:
        say(f"uwfmil: {problem}")
    return 2 if found["problems"] else 0


def _describe(found: dict[str, Any]) -> str:
    patients = f" of {counted(found['patients'], 'patient')}" if found["patients"] else ", with no patient ids"
    lines = [f"{counted(found['images'], 'usable image')}{patients}.", f"Split: {found['split']}."]
    for name, target in (found["targets"] or {"The task": found}).items():
        lines += [f"\n{name} is {target['summary']}. {target['advice']}".rstrip() + "\n", _counts(target)]
    lines += _section("Left out", [f"{row['image']}: {row['reason']}" for row in found["rejected"]])
    lines += _section("Files with no row", found["unlisted"])
    lines += _section("One image under two labels", [", ".join(group) for group in found["conflicts"]])
    lines += _section("Copies and repeats of one eye", [", ".join(group) for group in found["duplicates"]])
    lines += _section("Also in the pretraining set", found["in_pretraining"])
    return "\n".join(lines + [f"\n{note}" for note in found["notes"]])


def _counts(target: dict[str, Any]) -> str:
    parts = target["folds"][0] if target["folds"] else {}
    header = ["Class", "Images", *(f"{part} (fold 0)" if len(target["folds"]) > 1 else part for part in parts)]
    tallies = target, *parts.values()
    rows = [[name, *(tally["classes"][name] for tally in tallies)] for name in target["classes"]]
    if not rows:
        rows.append(["(images)", target["images"], *(target["sizes"][0][part] for part in parts)])
    if target["patients"]:
        rows.append(["(patients)", *(tally["patients"] for tally in tallies)])
    return text_table(header, rows)


def _section(title: str, items: Sequence[str]) -> list[str]:
    more = [f"  and {len(items) - MOST_LINES:,} more, which --json lists"] if len(items) > MOST_LINES else []
    return [f"\n{title} ({len(items):,})", *(f"  {item}" for item in items[:MOST_LINES]), *more] if items else []


def shard(
    flags: ImageFlags,
    where: LaunchFlags,
    data: Annotated[str | None, Argument(metavar="IMAGES", help="A folder or a table.")] = None,
    exclude: Annotated[list[Path] | None, Option(metavar="DATA...", help="Cohorts or studies to keep out.")] = None,
    format: Annotated[Literal["png", "jpeg"] | None, Option(help="png is lossless (default); jpeg is faster.")] = None,
    verify: Annotated[bool, Option("--verify", help="Check the shards' counts and checksums.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace shards of other images or settings.")] = False,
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

    if verify and (data is None or Path(data, INDEX).is_file()):
        return print(verify_shards(Path(data or out)))
    if data is None:
        raise InputError("There is nothing to shard; give a folder or a table of images.")
    if not (verify and (out / INDEX).is_file()):
        how = validated(Sharding, nested(parse_assignments(changes or ()) | given(format=format)), "Settings")
        if not make_shards(flags.settings(data), exclude or (), how, out, where.launch(workers=workers), overwrite):
            return None
        _show_shards(out)
    return print(verify_shards(out)) if verify else None


def _show_shards(out: Path) -> None:
    from uwfmil.shards import PRIVATE
    from uwfmil.shards.index import SPLITS, read_index
    from uwfmil.shards.sources import LEFT_OUT, SOURCE_MAP

    index = read_index(out)
    by = "patient" if index.about["by_patient"] else "image, since no patient ids were given"
    print(f"{out}: " + ", ".join(f"{index.count(split):,} {split}" for split in SPLITS) + f", split by {by}.")
    if index.about["left_out"]:
        say(f"Left out: {index.about['left_out']}; see {out / PRIVATE / LEFT_OUT}.")
    say(f"{out / PRIVATE / SOURCE_MAP} maps keys back to files. Leave {PRIVATE}/ behind when you share the shards.")
