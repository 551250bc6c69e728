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
    """The folders that could be the sweep of a model in `folder`, nearest first: the parent of each `models` above it.

    `folder` must be resolved. Only names are looked at.
    """
    return [above.parent for above in (folder, *folder.parents) if above.name == MODELS]
