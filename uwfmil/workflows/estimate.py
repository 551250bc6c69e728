"""A rough GPU time for work that has not run, from the project's goals for an H100. None has been measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.messages import counted, hours_text
from uwfmil.encoders.weights import Weights

TOKENS = 197  # of a tile
VIT_WEIGHTS = {"tiny": 0.5e6, "small": 22e6, "base": 86e6, "large": 303e6}
TILES_A_SECOND = 7000  # with a ViT-B. Reading keeps a smaller encoder from going faster
PRODUCTS_A_SECOND = TILES_A_SECOND * TOKENS * VIT_WEIGHTS["base"]  # multiply-adds
HEAD_STEPS_A_SECOND = 15_000
TUNING_STEPS_A_SECOND = 200  # besides their arithmetic
START_SECONDS = 10  # a job's imports and weights


class GpuSeconds(NamedTuple):
    """If early stopping comes as soon as it can, and if it never does."""

    least: float = 0
    most: float = 0

    @classmethod
    def of_epochs(cls, seconds: float, epochs: int, patience: int) -> "GpuSeconds":
        return cls(seconds * min(epochs, patience + 1), seconds * epochs)


def weights_in(weights: Weights) -> float:
    """By the size of its files. One that is still training is taken for a ViT-B."""
    path = Path(weights.path)
    files = list(path.glob("*.safetensors")) if path.is_dir() else [path] if path.exists() else []
    return sum(file.stat().st_size for file in files) / 4 or VIT_WEIGHTS["base"]


def tile_seconds(weights: Weights) -> float:
    return max(1, weights_in(weights) / VIT_WEIGHTS["base"]) / TILES_A_SECOND


def describe_estimate(jobs: Sequence[int], estimates: Sequence[GpuSeconds]) -> str:
    """`jobs` has the number of GPUs of each."""
    if not jobs:
        return "No GPU jobs."
    starting, (least, most) = START_SECONDS * sum(jobs), map(sum, zip(*estimates, strict=True))
    hours = " to ".join(dict.fromkeys(hours_text((starting + seconds) / 3600) for seconds in (least, most)))
    return (
        f"{counted(len(jobs), 'GPU job')}: roughly {hours} GPU hours, at the unmeasured rates of our goals for an H100."
    )
