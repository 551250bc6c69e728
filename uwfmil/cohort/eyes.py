"""Tables with a row for each patient, where {eye} in a column's name stands for its left and its right form."""

import re
from collections.abc import Sequence

EYE = "{eye}"
SIDES = {"left": ("left", "l", "os", "le"), "right": ("right", "r", "od", "re")}


def forms(name: str, side: str) -> list[str]:
    return [name.replace(EYE, word) for word in SIDES[side]] if EYE in name else [name]


def paired(header: Sequence[str]) -> list[str]:
    """The names, with {eye} in them, that stand for two of these columns."""
    words = "|".join(SIDES["left"])
    names = (re.sub(rf"(?<![a-z])({words})(?![a-z])|^left|left$", EYE, name, count=1) for name in header)
    return [name for name in names if EYE in name and set(forms(name, "right")) & set(header)]


def side_of(cell: str) -> str:
    """One name for L, OS and left. Any other code, such as 0 and 1, stands for itself."""
    word = cell.strip().casefold().removesuffix(" eye")
    return next((side for side, words in SIDES.items() if word in words), word)
