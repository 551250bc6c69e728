"""timm's published models."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError
from uwfmil.encoders.checkpoints.sniff import is_safetensors, tensor_names
from uwfmil.encoders.sources.base import Source, from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


ATTENDS = re.compile(r"attn|attention|qkv")


class TimmSource(Source):
    library, form = "timm", "timm:NAME"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, rest = name.partition(":")
        return Weights(name=name, library=self.library, architecture=rest) if prefix == "timm" and rest else None

    def fetch(self, weights: Weights) -> Weights:
        folder = from_hub(_repository(weights.architecture), weights.revision, ["model.safetensors"])
        return weights.model_copy(update={"path": str(folder / "model.safetensors"), "revision": folder.name})

    def page(self, weights: Weights) -> str:
        return f"timm/{weights.architecture}"

    def must_be_asked(self, weights: Weights) -> bool:
        """A network with no attention always gives its own embedding, at any size."""
        path = Path(weights.path)
        return not weights.pooling and (not is_safetensors(path) or any(map(ATTENDS.search, tensor_names(path))))

    def load(self, weights: Weights) -> "Network":
        import timm

        from uwfmil.encoders.network import at_a_size_that_runs, from_timm

        if (config := timm.models.get_pretrained_cfg(weights.architecture)) is None:
            raise InputError(f"timm has no model {weights.architecture}; check the name, or upgrade timm.")
        # The classifier and pooling stay as published: changing either makes timm load loosely, or swap the norm.
        overlay = {"file": weights.path, "custom_load": False}
        create = partial(timm.create_model, weights.architecture, pretrained=True, pretrained_cfg_overlay=overlay)
        return from_timm(at_a_size_that_runs(weights.architecture, create), (config.mean, config.std))


def _repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"  # spares the planner importing torch
    import timm

    if not timm.is_model(name) or not (repository := timm.get_pretrained_cfg(name).hf_hub_id):
        raise InputError(f"timm has no pretrained model {name}; see timm.list_models(pretrained=True).")
    return str(repository)
