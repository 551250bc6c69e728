"""timm's published models."""

from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError
from uwfmil.encoders.sources.base import Source, from_hub
from uwfmil.encoders.weights import TILE, Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


class TimmSource(Source):
    library, form = "timm", "timm:NAME"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, rest = name.partition(":")
        return Weights(name=name, library=self.library, architecture=rest) if prefix == "timm" and rest else None

    def fetch(self, weights: Weights) -> Weights:
        folder = from_hub(_repository(weights.architecture), weights.revision, ["model.safetensors"])
        return weights.model_copy(update={"path": str(folder / "model.safetensors"), "revision": folder.name})

    def load(self, weights: Weights) -> "Network":
        import timm

        from uwfmil.encoders.network import from_timm

        if (config := timm.models.get_pretrained_cfg(weights.architecture)) is None:
            raise InputError(f"timm has no model {weights.architecture}; check the name, or upgrade timm.")
        size = {"img_size": TILE} if config.fixed_input_size else {}
        # The classifier and pooling stay as published: changing either makes timm load loosely, or swap the norm.
        overlay = {"file": weights.path, "custom_load": False}
        model = timm.create_model(weights.architecture, pretrained=True, pretrained_cfg_overlay=overlay, **size)
        return from_timm(model, (config.mean, config.std))


def _repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"  # spares the planner importing torch
    import timm

    if not timm.is_model(name) or not (repository := timm.get_pretrained_cfg(name).hf_hub_id):
        raise InputError(f"timm has no pretrained model {name}; see timm.list_models(pretrained=True).")
    return str(repository)
