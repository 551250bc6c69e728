"""What the recipe best costs beside strong: whole sweeps from native files, each with an empty cache."""

import resource
import statistics
from collections.abc import Iterator

from benchmarks.timing import Row, Setup, command
from benchmarks.whole import write_images

IMAGES = 40
MAX_RATIO = 1.5
TURNS = 3  # on a shared machine, even CPU time drifts by a quarter between two runs


def _cpu_seconds(*arguments: object) -> float:
    """Of the command and its workers. Unlike the clock's, it does not depend on how the work is shared out."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    command(*arguments)
    return used() - before


def measure(setup: Setup) -> Iterator[Row]:
    write_images(setup, IMAGES)
    sweep = ("sweep", "--data", setup.scratch / "images", "--encoder", "timm:resnet18.a1_in1k", "--seeds=1")
    options = ("--no-report", "--device=cpu")
    seconds: dict[str, list[float]] = {"strong": [], "best": []}
    for turn in range(TURNS):
        for recipe, taken in seconds.items():
            out = setup.scratch / f"{recipe}-{turn}"
            taken.append(_cpu_seconds(*sweep, *options, "--recipe", recipe, "--out", out))
    strong, best = map(statistics.median, seconds.values())
    check = f"{best / strong:.2f} times strong's CPU time, of at most {MAX_RATIO}"
    name = f"The best recipe against strong, from {IMAGES} native files"
    yield Row(name, best, "core-s", strong, check, best <= MAX_RATIO * strong)
