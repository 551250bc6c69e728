"""What a new user waits for: the demo, and a first report. Neither finds anything compiled."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Row, Setup, command
from benchmarks.whole import write_images

IMAGES = 40
FOLDS = 3  # so that a test fold is large enough for the UMAP picture


def measure(setup: Setup) -> Iterator[Row]:
    os.environ["NUMBA_CACHE_DIR"] = str(setup.scratch / "compiled-for-the-demo")
    elapsed, _ = command("demo", "--out", setup.scratch / "demo")
    yield Row("The demo", elapsed, "s")

    write_images(setup, IMAGES)
    out = setup.scratch / "out"
    study = ("--data", setup.scratch / "images", "--encoder", "timm:resnet18.a1_in1k", "--folds", FOLDS)
    options = ("--no-report", "--device", setup.device, "--cache", setup.scratch / "cache")
    sweep, _ = command("sweep", *study, *options, "--out", out)
    yield _first_report(f"A first report, against its sweep of {IMAGES} native files", out, sweep)

    unmapped = setup.scratch / "unmapped"
    command("sweep", *study, *options, "--set=report.maps=0", "--out", unmapped)
    yield _first_report("The same with no evidence maps", unmapped, sweep)


def _first_report(name: str, out: Path, sweep_seconds: float) -> Row:
    os.environ["NUMBA_CACHE_DIR"] = f"{out}-compiled"
    elapsed, _ = command("report", out)
    has_umap = any(out.glob("figures/*-umap.png"))
    return Row(name, elapsed, "s", sweep_seconds, "with UMAP", has_umap)
