"""The demo's data and settings: small enough for two cores, and with nothing to download."""

import filecmp
import json
from pathlib import Path

from uwfmil.cohort.synthetic import GRADES, write_cohort
from uwfmil.core.errors import InputError
from uwfmil.core.files import write_text
from uwfmil.core.messages import say
from uwfmil.core.ownership import OwnFiles

PATIENTS = 48
UNLABELLED_PATIENTS = 20
SIDE = 616  # of each image, which is three tiles across
STUDY = f"""\
# The demo's study. Its images are synthetic, so its scores mean nothing clinically.
[datasets.synthetic]
source = "labelled/labels.csv"
classes = {json.dumps(GRADES)}
folds = 4

[sweep]
encoders = ["pretrain"]
seeds = [0, 1]

[images]
size = {SIDE}

[variants.strong]
recipe = "strong"

[report]
title = "uwfmil demo on synthetic images"
maps = 3
"""


def prepare_demo(out: Path) -> list[list[str]]:
    """Writes the images and the study, and returns the commands to run."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give --out a folder.")
    say(f"Drawing {2 * (PATIENTS + UNLABELLED_PATIENTS)} synthetic images in {out}. They are not real eyes.")
    with OwnFiles(out).writing() as drafts:
        write_cohort(drafts / "labelled", PATIENTS, size=(SIDE, SIDE))
        unlabelled = write_cohort(drafts / "unlabelled", UNLABELLED_PATIENTS, seed=1, size=(SIDE, SIDE))
        write_text(drafts / "demo.toml", STUDY)
        _discard_unchanged(drafts, out)

    shards = str(out / "shards")
    recipe = ["--model=tiny", "--epochs=3", "--batch-size=8", "--set=crops=4", "--set=learning_rate=3e-3"]
    return [
        ["shard", str(out / unlabelled.relative_to(drafts)), "--out", shards, f"--set=size={SIDE}"],
        ["pretrain", "--shards", shards, "--out", str(out / "pretrain"), "--device=cpu", "--processes=2", *recipe],
        ["sweep", str(out / "demo.toml"), "--out", str(out / "sweep")],
    ]


def _discard_unchanged(drafts: Path, out: Path) -> None:
    """A file that is already there is left alone, so that a second demo finds its work done."""
    for draft in list(drafts.rglob("*")):
        path = out / draft.relative_to(drafts)
        if draft.is_file() and path.is_file() and filecmp.cmp(draft, path, shallow=False):
            draft.unlink()
