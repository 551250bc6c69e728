"""A run's outputs file as earlier releases wrote it.

That of 8465f5d has no predictions for the validation examples, no evidence for a head without attention, and no
package versions. That of c35ff6e has the validation examples' probabilities, but not their raw outputs.
"""

import math
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open

from uwfmil.core.files import Json


def has_arrays(outputs: Path, names: Iterable[str]) -> bool:
    with safe_open(outputs, "numpy") as file:
        return set(names) <= set(file.keys())


def upgraded_description(about: Json) -> Json:
    return {"versions": {}, **about}


def logged_validation_score(about: Json) -> float:
    """For a run with no validation predictions: the score of its best epoch. Ridge regression logged none."""
    if not about["history"]:
        return math.nan
    return float(about["history"][about["best_epoch"] - 1]["val_score"])
