"""Every source of encoders, in the order in which they are asked about a name."""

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
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

_ORDER = TimmSource(), TransformersSource(), TorchvisionSource(), CheckpointSource(), PretrainedSource()
SOURCES = {source.library: source for source in _ORDER}


def source_of(weights: Weights) -> Source:
    return SOURCES[weights.library]


def identity_of(weights: Weights) -> tuple[object, ...]:
    """What decides the features. A folder's name and place do not."""
    own = ["own"] if weights.pooling == "own" else []  # the other poolings are always stored
    given = [weights.normalisation] if weights.normalisation else []
    return weights.library, source_of(weights).build_name(weights), weights.sha256, *own, *given


def describe(weights: Weights) -> str:
    """Which weights a name stands for, as a reader could find them again."""
    page, kind = source_of(weights).page(weights), weights.architecture
    if page and weights.revision:
        return f"{page} at revision {weights.revision[:12]}"
    return f"the file {Path(weights.path).name}" + (f" as {kind}" if kind and Path(weights.path).is_file() else "")


def parse_encoder(name: str, base: Path) -> Weights:
    """Paths are relative to `base`."""
    found = preset(name) or next(filter(None, (each.recognise(name, base) for each in SOURCES.values())), None)
    if found is None:
        forms = ", ".join(source.form for source in SOURCES.values() if source.form)
        raise InputError(f"{name} is not an encoder; {choices(name, PRESETS)}, {forms}.")
    return found


def load_network(weights: Weights) -> "Network":
    try:
        network = source_of(weights).load(weights)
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
