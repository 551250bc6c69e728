"""What a new user waits for: the demo, and a first report. Neither finds anything compiled."""

import os
from collections.abc import Iterator

from benchmarks.timing import Row, Setup, command
from benchmarks.whole import write_images

IMAGES = 40
FOLDS = 3  # so that a test fold is large enough for the UMAP picture


def measure(setup: Setup) -> Iterator[Row]:
    os.environ["NUMBA_CACHE_DIR"] = str(setup.scratch / "compiled-for-the-demo")
    elapsed, _ = command("demo", "--out", setup.scratch / "demo")
    yield Row("The demo", elapsed, "s")

    os.environ["NUMBA_CACHE_DIR"] = str(setup.scratch / "compiled-for-the-report")
    write_images(setup, IMAGES)
    out = setup.scratch / "out"
    study = ("--data", setup.scratch / "images", "--encoder", "timm:resnet18.a1_in1k", "--folds", FOLDS)
    sweep, _ = command("sweep", *study, "--no-report", "--device", setup.device, "--out", out)
    report, _ = command("report", out)
    has_umap = any(out.glob("figures/*-umap.png"))
    yield Row(f"A first report, against its sweep of {IMAGES} native files", report, "s", sweep, "with UMAP", has_umap)
