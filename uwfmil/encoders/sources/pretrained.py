"""The encoders that `uwfmil pretrain` writes."""

from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.arrays import read_arrays
from uwfmil.encoders.sources.base import Source
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

ENCODER_FILE = "encoder.safetensors"
RUN_FILE = "run.json"


class PretrainedSource(Source):
    library, form = "mae", "the folder of a pretrain run"
    travels, takes_colour = True, False

    def recognise(self, name: str, base: Path) -> Weights | None:
        place = (base / Path(name).expanduser()).absolute()
        if (place / RUN_FILE).is_file() or (place / ENCODER_FILE).is_file():
            place /= ENCODER_FILE
        elif not (place.suffix == ".safetensors" and place.is_file()):
            return None
        return Weights(name=name, library=self.library, pooling="mean", path=str(place))

    def run_folder(self, weights: Weights) -> Path:
        return Path(weights.path).parent

    def load(self, weights: Weights) -> "Network":
        import timm

        from uwfmil.core.tensors import to_tensors
        from uwfmil.encoders.network import from_timm

        arrays, about = read_arrays(Path(weights.path), kind="encoder")
        model = timm.create_model(about["architecture"], **about["arguments"])
        model.load_state_dict(to_tensors(arrays))
        return from_timm(model, ([about["input"]["mean"]], [about["input"]["std"]]), channels=1)
