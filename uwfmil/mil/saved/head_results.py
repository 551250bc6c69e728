"""What a model's networks make of one example. It is the costly part of a prediction, and the part that is cached."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.imaging.tiles import LAYOUT_ARRAYS, Layout


class HeadResults(NamedTuple):
    """It depends on the example's own images alone: not on its covariates, another example, or a decision rule."""

    outputs: Array  # [heads, outputs]: the heads of the first model, then those of the next
    attention: Array | None  # [tiles of all its images]: the heads' mean. None where they have none
    ood_distance: Array | None  # []: the heads' mean. None where they have no out-of-distribution detector
    offset: Array | None  # [width]: its features less the training images', by the first head's detector
    layouts: list[Layout]  # one for each usable image

    @property
    def is_unfamiliar(self) -> bool | None:
        if self.ood_distance is None:
            return None
        return bool(self.ood_distance > 1)

    def attention_by_image(self) -> list[Array]:
        assert self.attention is not None
        ends = np.cumsum([len(layout.coords) for layout in self.layouts])
        return np.split(self.attention, ends[:-1])

    def to_arrays(self) -> dict[str, Array]:
        arrays = {name: value for name, value in self._asdict().items() if isinstance(value, np.ndarray)}
        for number, layout in enumerate(self.layouts):
            arrays |= {f"{number}.{name}": array for name, array in layout.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], images: int) -> "HeadResults":
        layouts = [Layout(*(arrays[f"{number}.{name}"] for name in LAYOUT_ARRAYS)) for number in range(images)]
        return cls(
            arrays["outputs"], arrays.get("attention"), arrays.get("ood_distance"), arrays.get("offset"), layouts
        )
