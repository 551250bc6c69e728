"""The words for the left and the right eye, and {eye}, which stands for them in a column's name."""

import re
from collections.abc import Sequence

EYE = "{eye}"
SIDES = {"left": ("left", "l", "os", "le"), "right": ("right", "r", "od", "re")}
_CODES = ({"0", "1"}, {"1", "2"})  # they tell the eyes apart, though not which is the left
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


def eyes_in_cells(cells: Sequence[str]) -> list[str]:
    """Each cell's side, or its code in a column of two codes. Empty for any other cell, such as OU."""
    sides = {cell: side_of(cell).removesuffix(".0") for cell in set(cells)}
    found = set(sides.values())
    known = set(SIDES)
    if known.isdisjoint(found):
        known = max(_CODES, key=lambda codes: len(codes & found))
        if any(side.isdecimal() for side in found - known):  # the eyes' ids, or a code for both
            known = set()
    return [sides[cell] if sides[cell] in known else "" for cell in cells]


def eyes_in_paths(paths: Sequence[str]) -> list[str]:
    """The eye that each file's name or folder mentions. An R in only a few of the paths can mean anything."""
    sides = [side_in_name(path) or _side_of_folder(path) for path in paths]
    if sides.count("") > len(sides) / 2:
        return [""] * len(sides)
    return sides


def _side_of_folder(path: str) -> str:
    sides = set(map(side_of, re.split(r"[/\\]", path)[:-1])).intersection(SIDES)
    return sides.pop() if len(sides) == 1 else ""
