"""Encoders in other people's checkpoint files."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.keys import key_of
from uwfmil.encoders.checkpoints.sniff import mentions, own_description
from uwfmil.encoders.sources.base import Source, absolute_path, file_from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".tar")
MAX_PACKED_BYTES = 400e6  # a ViT-B. A larger one in each of a sweep's models would fill a quota


class CheckpointSource(Source):
    """A checkpoint file as its makers saved it: on disk, or one file of a repository on the Hub."""

    library = "file"
    name_format = "a checkpoint file"

    def recognise(self, name: str, base: Path) -> Weights | None:
        path = absolute_path(name, base)
        if path.is_dir() or own_description(path):
            return None
        if path.is_file() or path.suffix.lower() in SUFFIXES:  # a missing file is named when it is pinned
            return Weights(name=name, library=self.library, path=str(path))
        return None

    def fetch(self, weights: Weights) -> Weights:
        if not weights.repository:
            return super().fetch(weights)
        _, _, model = weights.repository.partition("/")
        path = file_from_hub(weights.repository, weights.revision, f"{model}.pth")
        return weights.model_copy(update={"path": str(path), "revision": path.parent.name})

    def hub_repository(self, weights: Weights) -> str:
        return weights.repository

    def architecture_key(self, weights: Weights) -> str:
        return key_of(weights.architecture, weights.heads, weights.part)

    def needs_loading_to_check(self, weights: Weights) -> bool:
        return True

    def learnt_from_a_teacher(self, weights: Weights) -> bool:
        path = Path(weights.path)
        return super().learnt_from_a_teacher(weights) or (path.is_file() and mentions(path, "teacher"))

    def packed(self, weights: Weights) -> bytes | None:
        if weights.repository:
            return None
        return _encoder_alone(weights)

    def load(self, weights: Weights, size: int) -> "Network":
        from torch import nn

        from uwfmil.encoders.checkpoints.build import build
        from uwfmil.encoders.network import from_timm

        built = build(weights, size)
        if weights.norm_after_pooling:
            built.model.fc_norm = nn.LayerNorm(built.model.embed_dim, built.model.norm.eps)
            built.model.norm = nn.Identity()
        # The first convolution is [outputs, input channels, height, width].
        stem = next((parameter for parameter in built.model.parameters() if parameter.ndim == 4), None)
        is_grey = stem is not None and stem.shape[1] == 1
        network = from_timm(built.model, None, channels=1 if is_grey else 3, size=size)
        network.note = built.note
        return network


@lru_cache(maxsize=1)
def _encoder_alone(weights: Weights) -> bytes | None:
    """Without the file's optimiser, and its arguments, which can name a lab's folders."""
    from safetensors.torch import save

    from uwfmil.encoders.checkpoints.build import build

    tensors = build(weights).tensors
    if sum(value.nbytes for value in tensors.values()) > MAX_PACKED_BYTES:
        return None
    prefix = f"{weights.part}." if weights.part else ""
    return save({prefix + name: value.contiguous().clone() for name, value in tensors.items()})
