"""Whole sweeps, start-up included: against a plain script with a feature cache, and one recipe against the other."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from PIL import Image, ImageChops, ImageDraw

from benchmarks.timing import Row, Setup, command
from uwfmil.core.machine import gpu_names

IMAGES, EPOCHS = 80, 40  # a fixed number of epochs, so that both sides do the same work


def write_images(setup: Setup, count: int) -> None:
    """The native images, shifted so that each is new, and with a planted lesion in one class."""
    sources, rng = setup.images(), np.random.default_rng(0)
    for number in range(count):
        image = ImageChops.offset(Image.open(sources[number // 2 % len(sources)]), 3 * number, 0)
        if number % 2:
            ImageDraw.Draw(image).circle(tuple(rng.uniform(0.4, 0.6, 2) * image.size), 120, "yellow")
        (folder := setup.scratch / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.jpg", quality=90)


def measure(setup: Setup) -> Iterator[Row]:
    write_images(setup, IMAGES)
    images, out = setup.scratch / "images", setup.scratch / "out"
    device = "cuda" if setup.device != "cpu" and gpu_names() else "cpu"
    sweep = ("sweep", "--data", images, "--encoder", "timm:resnet18.a1_in1k", "--no-report", "--device", device)
    ours, _ = command(*sweep, f"--set=head.epochs={EPOCHS}", f"--set=head.patience={EPOCHS}", "--out", out)
    theirs, _ = command(images, out / "splits.csv", EPOCHS, device, module="benchmarks.plain")
    one, other = (pd.read_csv(path).auroc.mean() for path in (out / "results.csv", setup.scratch / "plain.csv"))
    yield Row(
        "80 native files to results.csv",
        ours,
        "s",
        theirs,
        f"AUROC {one:.3f} against {other:.3f}",
        abs(one - other) < 0.1,
    )
    paper, strong = (
        command(*sweep, "--recipe", recipe, "--cache", out / "cache", "--out", setup.scratch / recipe)[0]
        for recipe in ("paper", "strong")
    )
    yield Row("The strong recipe against the paper's, from cached features", strong, "s", paper, "another model")
