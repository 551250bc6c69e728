"""An encoder's name, and once it is pinned, the exact bytes behind it."""

from typing import Literal

from uwfmil.core.config import Settings

TILE = 224  # what every encoder is shown


class Weights(Settings):
    name: str
    library: str  # the name of its source
    architecture: str = ""
    pooling: Literal["cls", "mean"] | None = None  # None leaves it to the network
    revision: str | None = None
    sha256: str = ""
    path: str = ""
    stamp: str = ""
