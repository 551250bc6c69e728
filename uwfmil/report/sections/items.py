"""What a section is made of: tables, illustrations and flags."""

from collections.abc import Callable
from typing import NamedTuple

from matplotlib.figure import Figure

from uwfmil.report.results.collected import ArmResults
from uwfmil.report.tables.text_table import TextTable

MAX_PANELS = 8


class Illustration(NamedTuple):
    """A figure that is yet to be drawn, so that the page can go on if drawing it fails."""

    name: str  # for its files
    title: str
    caption: str
    draw: Callable[[], Figure]


class Flag(NamedTuple):
    """A warning of a possible shortcut, which goes at the top of the page."""

    text: str


Item = TextTable | Illustration | Flag


def featured(arms: list[ArmResults]) -> tuple[list[ArmResults], str]:
    """The arms that a figure has room for, and a sentence for its caption if that is not all of them."""
    in_order = sorted(arms, key=lambda arm: (arm.is_candidate, not arm.is_base))
    if len(arms) <= MAX_PANELS:
        return in_order, ""
    return in_order[:MAX_PANELS], f" The first {MAX_PANELS} of {len(arms)} are shown."
