"""A checkpoint file as its makers saved it: on disk, or one file of a repository on the Hub."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.keys import key_of
from uwfmil.encoders.checkpoints.sniff import own_description
from uwfmil.encoders.sources.base import Source, from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".tar")
LARGEST_PACKED = 400e6  # a ViT-B. A larger one in each of a sweep's models would fill a quota


class CheckpointSource(Source):
    library, form = "file", "a checkpoint file"

    def recognise(self, name: str, base: Path) -> Weights | None:
        path = (base / Path(name).expanduser()).absolute()
        if path.is_dir() or not (path.is_file() or path.suffix.lower() in SUFFIXES) or own_description(path):
            return None
        return Weights(name=name, library=self.library, path=str(path))

    def fetch(self, weights: Weights) -> Weights:
        if not weights.repository:
            return super().fetch(weights)
        file = f"{weights.repository.partition('/')[2]}.pth"
        folder = from_hub(weights.repository, weights.revision, [file])
        return weights.model_copy(update={"path": str(folder / file), "revision": folder.name})

    def page(self, weights: Weights) -> str:
        return weights.repository

    def build_name(self, weights: Weights) -> str:
        return key_of(weights.architecture, weights.heads, weights.part)

    def must_be_asked(self, weights: Weights) -> bool:
        return True

    def packed(self, weights: Weights) -> bytes | None:
        return None if weights.repository else _encoder_alone(weights)

    def load(self, weights: Weights) -> "Network":
        from uwfmil.encoders.checkpoints.build import build
        from uwfmil.encoders.network import from_timm

        model, _, note = build(weights)
        stem = next((value for value in model.parameters() if value.ndim == 4), None)
        network = from_timm(model, None, channels=1 if stem is not None and stem.shape[1] == 1 else 3)
        return replace(network, note=note)


@lru_cache(maxsize=1)
def _encoder_alone(weights: Weights) -> bytes | None:
    """Without the file's optimiser, and its arguments, which can name a lab's folders."""
    from safetensors.torch import save

    from uwfmil.encoders.checkpoints.build import build

    tensors = build(weights).tensors
    if sum(value.nbytes for value in tensors.values()) > LARGEST_PACKED:
        return None
    prefix = f"{weights.part}." if weights.part else ""
    return save({prefix + name: value.contiguous().clone() for name, value in tensors.items()})
