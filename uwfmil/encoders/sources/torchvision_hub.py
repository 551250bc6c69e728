"""torchvision's published models."""

from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.encoders.sources.base import Source, not_a_vit
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


class TorchvisionSource(Source):
    """A torchvision model with its first ImageNet weights. Only presets name these."""

    library = "torchvision"

    def fetch(self, weights: Weights) -> Weights:
        import torch
        import torchvision

        url = torchvision.models.get_model_weights(weights.architecture)["IMAGENET1K_V1"].url
        path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            _, _, hash_prefix = path.stem.rpartition("-")  # as in resnet50-0676ba61.pth
            torch.hub.download_url_to_file(url, str(path), hash_prefix=hash_prefix, progress=False)
        return weights.model_copy(update={"path": str(path)})

    def require_tokens(self, weights: Weights) -> None:
        import torch
        import torchvision

        from uwfmil.encoders.network import from_torchvision

        with torch.device("meta"):  # which allocates nothing
            network = from_torchvision(torchvision.models.get_model(weights.architecture))
        if not network.blocks:
            raise not_a_vit(weights.name)

    def load(self, weights: Weights, size: int) -> "Network":
        import torchvision
        from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

        from uwfmil.encoders.checkpoints.read import read_tensors
        from uwfmil.encoders.network import from_torchvision

        model = torchvision.models.get_model(weights.architecture)
        tensors = read_tensors(Path(weights.path))
        if isinstance(model, VisionTransformer) and size != model.image_size:
            model = torchvision.models.get_model(weights.architecture, image_size=size)
            tensors = interpolate_embeddings(size, model.patch_size, tensors)
        model.load_state_dict(tensors)
        return from_torchvision(model, size)
