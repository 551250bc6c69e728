"""init, doctor and check."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from uwfmil.cli.options import dataset_flags
from uwfmil.cli.printing import table
from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.config import parse_assignments
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.core.messages import counted, say
from uwfmil.study.check import check as check_data
from uwfmil.study.definition import load_study
from uwfmil.study.doctor import examine
from uwfmil.study.starter import write_starters

MOST_LINES = 10
SHEET = Path("runs/check/contact-sheet.png")


def init(_: Namespace) -> None:
    write_starters(Path())
    say("Point `source` at your data, then run `uwfmil check uwfmil.toml` and `uwfmil sweep`.")


def doctor(options: Namespace) -> None:
    for works, subject, text in examine(options.profile):
        print(f"{'ok' if works else 'no':4}{subject:13}{text}", flush=True)


def check(options: Namespace) -> int:
    flags = dataset_flags(options)
    path = Path(flags.pop("source")) if options.data.lower().endswith(".toml") else None
    study, _ = load_study(path, flags, parse_assignments(options.set))
    real = [name for name, spec in study.datasets.items() if spec.source]
    if (name := options.dataset or (real[0] if len(real) == 1 else None)) not in real:
        raise InputError(f"The study has the data sets {listed(real)}; choose one with --dataset.")
    sheet = options.contact_sheet or (None if options.json else SHEET)
    if sheet == SHEET:
        make_picture_folder(SHEET.parent)
    found = check_data(study.datasets[name], study.images, options.shards, sheet)
    print(json.dumps(found, indent=2) if options.json else _describe(found))
    if sheet:
        say(f"Examples of each class are in {sheet}.")
    for problem in found["problems"]:
        say(f"uwfmil: {problem}")
    return 2 if found["problems"] else 0


def _describe(found: Json) -> str:
    patients = f" of {counted(found['patients'], 'patient')}" if found["patients"] else ", with no patient ids"
    lines = [
        f"{counted(found['images'], 'usable image')}{patients}. The task is {found['task']}.",
        f"Split: {found['split']}.",
        "",
    ]
    parts = found["folds"][0] if found["folds"] else {}
    header = ["Class", "Images", *(f"{part} (fold 0)" if len(found["folds"]) > 1 else part for part in parts)]
    rows = [
        [name, count, *(tally["classes"][name] for tally in parts.values())] for name, count in found["classes"].items()
    ]
    rows += [["(patients)", found["patients"], *(tally["patients"] for tally in parts.values())]] * bool(
        found["patients"]
    )
    lines.append(table(header, rows))
    lines += _section("Left out", [f"{row['image']}: {row['reason']}" for row in found["rejected"]])
    lines += _section("Files with no row", found["unlisted"])
    lines += _section("One image under two labels", [", ".join(group) for group in found["conflicts"]])
    lines += _section("Copies and repeats of one eye", [", ".join(group) for group in found["duplicates"]])
    lines += _section("Also in the pretraining set", found["in_pretraining"])
    return "\n".join(lines + [f"\n{note}" for note in found["notes"]])


def _section(title: str, items: Sequence[str]) -> list[str]:
    more = [f"  and {len(items) - MOST_LINES:,} more, which --json lists"] * (len(items) > MOST_LINES)
    return [f"\n{title} ({len(items):,})", *(f"  {item}" for item in items[:MOST_LINES]), *more] if items else []
