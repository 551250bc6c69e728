"""Every source of encoders, and what is asked of an encoder whichever its source."""

from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, choices
from uwfmil.encoders.presets import PRESETS, preset
from uwfmil.encoders.sources.base import Source
from uwfmil.encoders.sources.checkpoint import CheckpointSource
from uwfmil.encoders.sources.pretrained import PretrainedSource
from uwfmil.encoders.sources.timm_hub import TimmSource
from uwfmil.encoders.sources.torchvision_hub import TorchvisionSource
from uwfmil.encoders.sources.transformers_hub import TransformersSource
from uwfmil.encoders.weights import TILE, Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

# In the order in which they are asked about a name.
_SOURCES = (TimmSource(), TransformersSource(), TorchvisionSource(), CheckpointSource(), PretrainedSource())
SOURCES = {source.library: source for source in _SOURCES}


def source_of(weights: Weights) -> Source:
    return SOURCES[weights.library]


def identity_of(weights: Weights) -> tuple[object, ...]:
    """All that decides an encoder's stored features. Its name and its path do not.

    The CLS token and the mean are both stored, so a choice between them belongs in the key of what reads them.
    """
    if weights.joined:
        return tuple((identity_of(member), member.pooling) for member in weights.joined)
    identity: list[object] = [weights.library, source_of(weights).architecture_key(weights), weights.sha256]
    if weights.pooling == "own":
        identity.append("own")
    if weights.normalisation:
        identity.append(weights.normalisation)
    if weights.norm_after_pooling:
        identity.append("norm after pooling")
    return tuple(identity)


def describe(weights: Weights) -> str:
    """Which weights a name means, so that a reader could find them again."""
    if weights.joined:
        return " beside ".join(map(describe, weights.joined))
    repository = source_of(weights).hub_repository(weights)
    if repository and weights.revision:
        return f"{repository} at revision {weights.revision[:12]}"
    path = Path(weights.path)
    if weights.architecture and path.is_file():
        return f"the file {path.name} as {weights.architecture}"
    return f"the file {path.name}"


def parse_encoder(name: str, base: Path) -> Weights:
    """The weights that a user's name means. Paths are relative to `base`."""
    weights = preset(name)
    if weights:
        return weights
    for source in SOURCES.values():
        weights = source.recognise(name, base)
        if weights:
            return weights
    formats = ", ".join(source.name_format for source in SOURCES.values() if source.name_format)
    raise InputError(f"{name} is not an encoder; {choices(name, PRESETS)}, {formats}.")


def load_network(weights: Weights, size: int = TILE) -> "Network":
    """Frozen, and in evaluation mode."""
    try:
        network = source_of(weights).load(weights, size)
    except InputError:
        raise
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"The weights of {weights.name} do not load ({reason}); check that they are this model's."
        ) from None
    network.normalisation = weights.normalisation or network.normalisation
    network.module.eval().requires_grad_(False)
    return network
