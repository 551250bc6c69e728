"""The demo's data and settings: small enough for two cores, and with nothing to download."""

import json
from pathlib import Path

from uwfmil.cohort.synthetic import GRADES, write_cohort
from uwfmil.core.files import write_text
from uwfmil.core.messages import say

PATIENTS, UNLABELLED_PATIENTS = 60, 30
STUDY = f"""\
# The demo's study. Its images are synthetic, so its scores mean nothing clinically.
[datasets.synthetic]
source = "labelled/labels.csv"
classes = {json.dumps(GRADES)}
folds = 3

[sweep]
encoders = ["pretrain"]
seeds = [0, 1]

[variants.standardised]
head.standardise = true

[variants.strong]
recipe = "strong"

[report]
title = "uwfmil demo on synthetic images"
"""


def prepare_demo(out: Path) -> list[list[str]]:
    """Writes the images and the study, and returns the commands to run."""
    say(f"Drawing {2 * (PATIENTS + UNLABELLED_PATIENTS)} synthetic images in {out}. They are not real eyes.")
    write_cohort(out / "labelled", PATIENTS)
    unlabelled = write_cohort(out / "unlabelled", UNLABELLED_PATIENTS, seed=1)
    write_text(out / "demo.toml", STUDY)
    recipe = ["--model=tiny", "--epochs=14", "--batch-size=16", "--set=learning_rate=1e-3", "--set=warmup_epochs=1"]
    shards, run = str(out / "shards"), str(out / "pretrain")
    return [
        ["shard", str(unlabelled), "--out", shards],
        ["pretrain", "--shards", shards, "--out", run, "--device=cpu", "--processes=2", *recipe],
        ["sweep", str(out / "demo.toml"), "--out", str(out / "sweep")],
    ]
