"""torchvision's first ImageNet weights, which presets name."""

from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.encoders.sources.base import Source
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


class TorchvisionSource(Source):
    library = "torchvision"

    def fetch(self, weights: Weights) -> Weights:
        import torch
        import torchvision

        url = torchvision.models.get_model_weights(weights.architecture)["IMAGENET1K_V1"].url
        path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2], progress=False)
        return weights.model_copy(update={"path": str(path)})

    def load(self, weights: Weights) -> "Network":
        import torch
        import torchvision
        from safetensors.torch import load_file

        from uwfmil.encoders.network import from_torchvision

        model, path = torchvision.models.get_model(weights.architecture), weights.path
        is_plain = path.endswith(".safetensors")
        model.load_state_dict(load_file(path) if is_plain else torch.load(path, "cpu", weights_only=True))
        return from_torchvision(model)
