"""An encoder's name, and once it is pinned, the exact bytes behind it."""

from typing import Literal

from uwfmil.core.config import Settings, added

TILE = 224  # what an encoder is shown, unless it runs only at a size of its own
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # means and standard deviations


class Weights(Settings):
    name: str
    library: str  # the name of its source
    architecture: str = ""
    pooling: Literal["cls", "mean", "own"] | None = None  # None leaves the choice of CLS or mean to the network
    revision: str | None = None
    sha256: str = ""
    path: str = ""
    stamp: str = ""
    checksum: str = added("")  # of the tensors' files alone, as their makers would give it
    repository: str = added("")
    part: str | None = added(None)
    heads: int | None = added(None)
    normalisation: Normalisation | None = added(None)
