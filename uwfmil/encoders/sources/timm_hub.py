"""timm's published models."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError
from uwfmil.encoders.checkpoints.sniff import is_safetensors, tensor_names
from uwfmil.encoders.sources.base import Source, file_from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


ATTENTION_TENSOR = re.compile(r"attn|attention|qkv")


class TimmSource(Source):
    """A model that timm publishes on the Hub."""

    library = "timm"
    name_format = "timm:NAME"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, architecture = name.partition(":")
        if prefix == "timm" and architecture:
            return Weights(name=name, library=self.library, architecture=architecture)
        return None

    def fetch(self, weights: Weights) -> Weights:
        path = file_from_hub(_repository(weights.architecture), weights.revision, "model.safetensors")
        return weights.model_copy(update={"path": str(path), "revision": path.parent.name})

    def hub_repository(self, weights: Weights) -> str:
        return f"timm/{weights.architecture}"

    def needs_loading_to_check(self, weights: Weights) -> bool:
        if weights.pooling:
            return False
        path = Path(weights.path)
        if not is_safetensors(path):
            return True
        # A network with no attention always gives its own embedding, at any size.
        return any(ATTENTION_TENSOR.search(name) for name in tensor_names(path))

    def load(self, weights: Weights, size: int) -> "Network":
        import timm

        from uwfmil.encoders.network import create_at_size, from_timm

        config = timm.models.get_pretrained_cfg(weights.architecture)
        if config is None:
            raise InputError(f"timm has no model {weights.architecture}; check the name, or upgrade timm.")
        # The classifier and pooling stay as published: changing either makes timm load loosely, or swap the norm.
        overlay = {"file": weights.path, "custom_load": False}
        create = partial(timm.create_model, weights.architecture, pretrained=True, pretrained_cfg_overlay=overlay)
        model = create_at_size(weights.architecture, create, size)
        return from_timm(model, (config.mean, config.std), size=size)


def _repository(name: str) -> str:
    if "." in name:  # it has its tag, so the planner need not import torch to find the default one
        return f"timm/{name}"
    import timm

    repository = timm.is_model(name) and timm.get_pretrained_cfg(name).hf_hub_id
    if not repository:
        raise InputError(f"timm has no pretrained model {name}; see timm.list_models(pretrained=True).")
    return str(repository)
