"""An encoder's name, and once it is pinned, the exact bytes behind it."""

from collections.abc import Sequence
from typing import Literal

from uwfmil.core.config import Settings, added
from uwfmil.core.keys import key_of

TILE = 224  # the size of an encoder's input, unless it runs only at a size of its own
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # means and standard deviations
JOINED = "joined"  # the library of A+B, and the kind of output that has each member's own embedding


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
    joined: tuple["Weights", ...] = added(())  # the encoders whose features lie side by side in its own

    @property
    def members(self) -> tuple["Weights", ...]:
        """The encoders that have a network and a file: itself, unless it joins others."""
        return self.joined or (self,)

    def with_members(self, members: Sequence["Weights"]) -> "Weights":
        """The same encoder, after a change to each of its `members`."""
        if self.joined:
            return join(self.name, members)
        (only,) = members
        return only


def join(name: str, members: Sequence[Weights]) -> Weights:
    """It is pinned once all its members are."""
    joined = Weights(name=name, library=JOINED, joined=tuple(members))
    hashes = [member.sha256 for member in members]
    if not all(hashes):
        return joined
    return joined.model_copy(update={"sha256": key_of(hashes)})


def member_precisions(weights: Weights, precision: str) -> list[str]:
    """One precision can stand for all. Where the members differ, it is like "bf16+fp32"."""
    if "+" in precision:
        return precision.split("+")
    return [precision] * len(weights.members)


def joined_precision(precisions: Sequence[str]) -> str:
    if len(set(precisions)) == 1:
        return precisions[0]
    return "+".join(precisions)
