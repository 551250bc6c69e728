"""What uwfmil asks of a source of encoders. Planning uses these, so they import torch only to load."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from uwfmil.core.errors import InputError
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network


LIMIT = "change the setting, or limit the variant's encoders"


class Source(ABC):
    library: ClassVar[str]  # stored with every model
    form: ClassVar[str] = ""  # how its encoders are named, for messages
    travels: ClassVar[bool] = False  # no hub has its weights, so a model's file holds them

    def recognise(self, name: str, base: Path) -> Weights | None:
        """Paths are relative to `base`."""
        return None

    def fetch(self, weights: Weights) -> Weights:
        """Returns them with their path."""
        raise InputError(f"The weights of {weights.name} are on no hub; name a copy on disk with --weights.")

    def files(self, weights: Weights) -> list[Path]:
        """Those that are hashed."""
        if not (path := Path(weights.path)).is_file():
            raise InputError(f"The weights of {weights.name} must be one file, and {path} is not; name the file.")
        return [path]

    def build_name(self, weights: Weights) -> str:
        """Whatever decides the features, beside the files' bytes."""
        return weights.architecture

    def page(self, weights: Weights) -> str:
        """Its repository on the Hub, if it has one."""
        return ""

    def must_be_asked(self, weights: Weights) -> bool:
        """Whether planning must load it, which takes seconds, to know that it loads and how it pools."""
        return False

    def require_tokens(self, weights: Weights) -> None:
        """Refuses what is no ViT, where that can be told before its weights are fetched."""
        return None

    def packed(self, weights: Weights) -> bytes | None:
        """A file that `load` takes, for a model to carry."""
        return Path(weights.path).read_bytes() if self.travels else None

    def run_folder(self, weights: Weights) -> Path | None:
        """Of the pretrain run that writes these weights."""
        return None

    @abstractmethod
    def load(self, weights: Weights) -> "Network":
        """Strictly."""


def from_hub(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder is named for the revision."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def not_a_vit(name: str) -> InputError:
    return InputError(f"{name} is not a ViT, so it has no CLS token or blocks to fine-tune; {LIMIT}.")


def no_cls(name: str) -> InputError:
    return InputError(f'{name} has no CLS token, so its pooling cannot be "cls"; {LIMIT}.')
