"""Where a sweep's folder keeps its models, and the encoders that they share."""

from pathlib import Path

from uwfmil.core.keys import key_of
from uwfmil.encoders.sources.registry import identity_of
from uwfmil.encoders.weights import Weights

MODELS = "models"
ENCODERS = Path(MODELS, "_encoders")  # no data set's folder can start with _


def encoder_file_name(weights: Weights) -> str:
    return f"{key_of(identity_of(weights))}.encoder"


def sweeps_holding(folder: Path) -> list[Path]:
    """Each folder whose models/ is or holds this resolved one, nearest first. Only the name is looked at."""
    return [above.parent for above in (folder, *folder.parents) if above.name == MODELS]
