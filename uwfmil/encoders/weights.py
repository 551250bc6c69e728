"""An encoder's name, and once it is pinned, the exact bytes behind it."""

from typing import Literal

from uwfmil.core.config import Settings, added

TILE = 224  # the size of an encoder's input, unless it runs only at a size of its own
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # means and standard deviations


class Weights(Settings):
    """Which encoder is meant and how to read it. Plans and models store this, so its fields keep their names."""

    name: str
    library: str  # the name of its source
    architecture: str = ""
    pooling: Literal["cls", "mean", "own"] | None = None  # None leaves the choice of CLS or mean to the network
    revision: str | None = None  # on the Hub
    sha256: str = ""  # of all its files; empty until it is pinned
    path: str = ""
    stamp: str = ""  # of its files when they were hashed
    checksum: str = added("")  # of the tensors' files alone, as their makers would give it
    repository: str = added("")  # on the Hub, for a checkpoint file that lies there
    part: str | None = added(None)  # the key or prefix that holds it in a checkpoint file
    heads: int | None = added(None)
    normalisation: Normalisation | None = added(None)  # where a study or a preset gives one
    norm_after_pooling: bool = added(False)  # a plain layer norm of the pooled tokens replaces the trained final norm
