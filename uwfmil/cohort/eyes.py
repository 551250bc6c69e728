"""The words for the left and the right eye, and {eye}, which stands for them in a column's name."""

import re
from collections.abc import Sequence

EYE = "{eye}"
SIDES = {"left": ("left", "l", "os", "le"), "right": ("right", "r", "od", "re")}
_LEFT_IN_A_NAME = re.compile(rf"(?<![a-z])({'|'.join(SIDES['left'])})(?![a-z])|^left|left$")


def names_for_side(name: str, side: str) -> list[str]:
    """What a column could be called for one eye: `{eye} grade` gives `left grade`, `l grade` and so on."""
    if EYE not in name:
        return [name]
    return [name.replace(EYE, word) for word in SIDES[side]]


def paired_columns(header: Sequence[str]) -> list[str]:
    """The names with {eye} in them that stand for two of these columns."""
    pairs = []
    for column in header:
        name = _LEFT_IN_A_NAME.sub(EYE, column, count=1)
        if EYE in name and set(names_for_side(name, "right")).intersection(header):
            pairs.append(name)
    return pairs


def side_of(cell: str) -> str:
    """`left` for L, OS and left eye, and `right` likewise. Any other code, such as 0 or 1, is returned as it is."""
    word = cell.strip().casefold().removesuffix(" eye").removesuffix("_eye")
    for side, words in SIDES.items():
        if word in words:
            return side
    return word


def side_in_name(path: str) -> str:
    """The one eye that a file's name mentions, as 17_left.jpg and P17OD.jpg do, or nothing."""
    name = re.split(r"[/\\]", path)[-1]
    sides = set(map(side_of, re.findall(r"[A-Za-z]+", name))).intersection(SIDES)
    return sides.pop() if len(sides) == 1 else ""
