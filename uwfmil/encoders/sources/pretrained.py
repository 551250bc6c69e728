"""The encoders that `uwfmil pretrain` writes."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, read_json_if_there
from uwfmil.encoders.checkpoints.sniff import own_description
from uwfmil.encoders.sources.base import Source, absolute_path
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.migrations.encoders import implied_pooling, implied_pooling_of_run, training_start, upgrade_description

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

# What lies in a run's folder.
ENCODER_FILE = "encoder.safetensors"
BEST_FILE = "best.safetensors"  # a link to the latest file in EPOCHS
EPOCHS = "epochs"
RUN_FILE = "run.json"
CHECKPOINT = "checkpoint.safetensors"


class PretrainedSource(Source):
    """The folder of a pretrain run, finished or not, or an encoder file from one."""

    library = "mae"  # models store this name, whichever method trained it
    name_format = "the folder of a pretrain run"

    def recognise(self, name: str, base: Path) -> Weights | None:
        path = absolute_path(name, base)
        if (path / RUN_FILE).is_file() or (path / ENCODER_FILE).is_file():
            path /= ENCODER_FILE
        elif path.suffix != ".safetensors" or not path.is_file():
            return None
        if path.name == BEST_FILE:
            path = path.resolve()  # the link moves on, and a sweep must not

        if path.exists():
            pooling = implied_pooling(_description(path))
        else:
            pooling = implied_pooling_of_run(read_json_if_there(path.parent / RUN_FILE))
        return Weights(name=name, library=self.library, pooling=pooling, path=str(path))

    def packed(self, weights: Weights) -> bytes:
        return Path(weights.path).read_bytes()

    def learnt_from_a_teacher(self, weights: Weights) -> bool:
        method, _ = training_start(_description(Path(weights.path)))
        return method != "mae"

    def run_folder(self, weights: Weights) -> Path:
        folder = Path(weights.path).parent
        if folder.name == EPOCHS and (folder.parent / RUN_FILE).is_file():
            return folder.parent
        return folder

    def load(self, weights: Weights, size: int) -> "Network":
        from uwfmil.core.tensors import to_tensors
        from uwfmil.encoders.network import from_timm

        arrays, stored = read_arrays(Path(weights.path), kind="encoder")
        description = upgrade_description(stored)
        model = create_vit(description)
        model.load_state_dict(to_tensors(arrays))
        if size != TILE:
            model.set_input_size(img_size=(size, size))  # which resamples its positions

        model_input = description["input"]
        normalisation = None
        if model_input["mean"] is not None:
            normalisation = (model_input["mean"], model_input["std"])
        network = from_timm(model, normalisation, channels=model_input["channels"], size=size)
        network.pooling = description.get("pooling", network.pooling)
        return network


def _description(file: Path) -> Json:
    return json.loads(own_description(file) or "{}")


def is_mae_from_scratch(weights: Weights) -> bool:
    """As the paper's own encoder was."""
    if weights.library != PretrainedSource.library:
        return False
    method, start = training_start(_description(Path(weights.path)))
    return method == "mae" and not start


def create_vit(recipe: Json) -> Any:
    """The ViT that an encoder file describes, with random weights."""
    import timm

    model = timm.create_model(recipe["architecture"], **recipe["arguments"])
    for module in model.modules():
        if hasattr(module, "eps"):  # timm has no plain argument for the norms' epsilon
            module.eps = recipe.get("epsilon", module.eps)
    return model.eval()


def would_overwrite(folder: Path) -> InputError:
    return InputError(
        f"{folder} holds a finished encoder, which training would overwrite; use it, or choose another --out."
    )
