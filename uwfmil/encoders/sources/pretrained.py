"""The encoders that `uwfmil pretrain` writes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, read_json_if_there
from uwfmil.encoders.checkpoints.sniff import own_description
from uwfmil.encoders.sources.base import Source
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

ENCODER_FILE = "encoder.safetensors"
BEST_FILE = "best.safetensors"  # a link to the latest file in EPOCHS
EPOCHS = "epochs"
RUN_FILE = "run.json"
CHECKPOINT = "checkpoint.safetensors"


class PretrainedSource(Source):
    library, form = "mae", "the folder of a pretrain run"  # models store this name, whichever method trained it
    travels = True

    def recognise(self, name: str, base: Path) -> Weights | None:
        place = (base / Path(name).expanduser()).absolute()
        if (place / RUN_FILE).is_file() or (place / ENCODER_FILE).is_file():
            place /= ENCODER_FILE
        elif not (place.suffix == ".safetensors" and place.is_file()):
            return None
        if place.name == BEST_FILE:
            place = place.resolve()  # the link moves on, and a sweep must not
        pooling = None if _says_its_pooling(place) else "mean"
        return Weights(name=name, library=self.library, pooling=pooling, path=str(place))

    def run_folder(self, weights: Weights) -> Path:
        folder = Path(weights.path).parent
        return folder.parent if folder.name == EPOCHS and (folder.parent / RUN_FILE).is_file() else folder

    def load(self, weights: Weights) -> "Network":
        import numpy as np

        from uwfmil.core.tensors import to_tensors
        from uwfmil.encoders.network import from_timm

        arrays, about = read_arrays(Path(weights.path), kind="encoder")
        model, fed = create_vit(about), about["input"]
        model.load_state_dict(to_tensors(arrays))
        own = None if fed["mean"] is None else [np.atleast_1d(fed[name]).tolist() for name in ("mean", "std")]
        network = from_timm(model, own, channels=fed.get("channels", 1))
        return replace(network, pooling=about.get("pooling", network.pooling))


def _says_its_pooling(file: Path) -> bool:
    """Or will, once its run has written it. Those of the first format do not, and are pooled by their mean."""
    if file.exists():
        return "pooling" in json.loads(own_description(file) or "{}")
    return "method" in read_json_if_there(file.parent / RUN_FILE).get("identity", {})


def is_mae_from_scratch(weights: Weights) -> bool:
    """As the paper's own encoder was."""
    if weights.library != PretrainedSource.library:
        return False
    settings = json.loads(own_description(Path(weights.path)) or "{}").get("settings", {})
    return settings.get("method", "mae") == "mae" and not settings.get("init")


def create_vit(recipe: Json) -> Any:
    """With new weights. timm has no plain argument for the norms' epsilon."""
    import timm

    model = timm.create_model(recipe["architecture"], **recipe["arguments"])
    for module in model.modules():
        if hasattr(module, "eps"):
            module.eps = recipe.get("epsilon", module.eps)
    return model.eval()


def would_overwrite(folder: Path) -> InputError:
    return InputError(
        f"{folder} holds a finished encoder, which training would overwrite; use it, or choose another --out."
    )
