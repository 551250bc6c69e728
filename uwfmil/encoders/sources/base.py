"""What uwfmil asks of a source of encoders. Planning uses sources, so they import torch only to load."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from uwfmil.core.errors import InputError
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


CHANGE_THE_SETTING = "change the setting, or limit the variant's encoders"
DINO_FAMILY = re.compile(r"dino|ibot", re.IGNORECASE)  # in a model's name


class Source(ABC):
    """A library or kind of file that encoders come from. It recognises their names, fetches them and loads them."""

    library: ClassVar[str]  # its name, which is stored with every model
    name_format: ClassVar[str] = ""  # how its encoders are named, for messages

    def recognise(self, name: str, base: Path) -> Weights | None:
        """The weights that a name means, if it is one of this source's. Paths are relative to `base`."""
        return None

    def fetch(self, weights: Weights) -> Weights:
        """Downloads the weights, and returns them with their path."""
        raise InputError(f"The weights of {weights.name} are on no hub; name a copy on disk with --weights.")

    def files(self, weights: Weights) -> list[Path]:
        """The files that are hashed."""
        path = Path(weights.path)
        if not path.is_file():
            raise InputError(f"The weights of {weights.name} must be one file, and {path} is not; name the file.")
        return [path]

    def architecture_key(self, weights: Weights) -> str:
        """Whatever decides how the network is built, beside the files' bytes."""
        return weights.architecture

    def hub_repository(self, weights: Weights) -> str:
        """Empty where it has none."""
        return ""

    def needs_loading_to_check(self, weights: Weights) -> bool:
        """Whether planning must load it, which takes seconds, to know that it loads and how it pools."""
        return False

    def require_tokens(self, weights: Weights) -> None:
        """Refuses what is no ViT, where that is known before its weights are fetched."""
        return None

    def packed(self, weights: Weights) -> bytes | None:
        """A file that `load` takes, for a model to carry. None where the weights can be fetched again."""
        return None

    def learnt_from_a_teacher(self, weights: Weights) -> bool:
        """Whether it was trained to match another network, as DINO's family was. It fetches nothing."""
        return bool(DINO_FAMILY.search(weights.architecture or Path(weights.path).name))

    def run_folder(self, weights: Weights) -> Path | None:
        """The folder of the pretrain run that writes these weights, if one does."""
        return None

    @abstractmethod
    def load(self, weights: Weights, size: int) -> "Network":
        """Builds the network for inputs of `size`, if it can take them. A tensor that is missing is an error."""


def from_hub(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Downloads the files that match, and returns their folder, which is named for the revision."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def file_from_hub(repository: str, revision: str | None, name: str) -> Path:
    """Downloads one file into such a folder. That needs no listing of the repository, which a mirror may not serve."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return Path(hf_hub_download(repository, name, revision=revision))


def absolute_path(name: str, base: Path) -> Path:
    return (base / Path(name).expanduser()).absolute()


def not_a_vit(name: str) -> InputError:
    return InputError(f"{name} is not a ViT, so it has no CLS token or blocks to fine-tune; {CHANGE_THE_SETTING}.")


def no_cls(name: str) -> InputError:
    return InputError(f'{name} has no CLS token, so its pooling cannot be "cls"; {CHANGE_THE_SETTING}.')
