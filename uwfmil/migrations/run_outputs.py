"""A run's outputs file as release 8465f5d wrote it.

It has no predictions for the validation examples, no evidence for a head without attention, and no package versions.
"""

import math
from pathlib import Path

from safetensors import safe_open

from uwfmil.core.files import Json


def has_held_out(outputs: Path) -> bool:
    """Whether the file has the run's predictions for its validation examples."""
    return "held_places" in _array_names(outputs)


def has_tile_values(outputs: Path, shows: str) -> bool:
    """Whether the file has its tiles' "attention" or "evidence"."""
    return shows in _array_names(outputs)


def _array_names(outputs: Path) -> list[str]:
    with safe_open(outputs, "numpy") as file:
        return list(file.keys())


def upgraded_description(about: Json) -> Json:
    return {"versions": {}, **about}


def logged_validation_score(about: Json) -> float:
    """For a run with no validation predictions: the score of its best epoch. Ridge regression logged none."""
    if not about["history"]:
        return math.nan
    return float(about["history"][about["best_epoch"] - 1]["val_score"])
