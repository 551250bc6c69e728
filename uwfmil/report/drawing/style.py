"""What the figures have in common."""

import math
import textwrap
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GUIDE = "#777777"  # for lines that are not data
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is text
    "text.usetex": False,
    "figure.autolayout": False,  # each figure chooses its own layout, whatever a matplotlibrc says
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, which journals ask for
}


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def short(text: str, max_length: int = 26) -> str:
    """With its middle cut out, since long names tend to differ at their ends."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def wrapped(text: str, width: int = 30) -> str:
    """In about three lines at most."""
    return textwrap.fill(short(text, 3 * width), width)


def panels(count: int, columns: int = 3, size: tuple[float, float] = (3.3, 3.0)) -> tuple[Figure, list[Any]]:
    """A figure and its axes, row by row. `size` is one panel's width and height in inches."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    width, height = size
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def label_text(label: str | float) -> str:
    if isinstance(label, str):
        return short(label)
    return f"{label:.3g}"
