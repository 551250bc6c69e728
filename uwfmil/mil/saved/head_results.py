"""What a model's networks make of one example. It is the costly part of a prediction, and the part that is cached."""

from collections.abc import Mapping
from typing import NamedTuple

from uwfmil.core.arrays import Array


class HeadResults(NamedTuple):
    """It depends on the example's own images alone: not on its covariates, another example, or a decision rule."""

    outputs: Array  # [heads, outputs]: the heads of the first model, then those of the next
    ood_distance: Array | None  # []: the heads' mean. None where they have no out-of-distribution detector
    offset: Array | None  # [width]: its features less the training images', by the first head's detector
    # [tiles of all its images]: the heads' mean, where they have any. A picture runs them again, so it is not cached.
    attention: Array | None = None

    @property
    def is_unfamiliar(self) -> bool | None:
        if self.ood_distance is None:
            return None
        return bool(self.ood_distance > 1)

    def to_arrays(self) -> dict[str, Array]:
        cached = self._replace(attention=None)
        return {name: value for name, value in cached._asdict().items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "HeadResults":
        return cls(arrays["outputs"], arrays.get("ood_distance"), arrays.get("offset"))
