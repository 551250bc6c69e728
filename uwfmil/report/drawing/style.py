"""What the figures have in common."""

import math
import textwrap
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is text
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def short(text: str, most: int = 26) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def wrapped(text: str, width: int = 30) -> str:
    return textwrap.fill(short(text, 3 * width), width)


def panels(count: int, columns: int = 3, size: tuple[float, float] = (3.3, 3.0)) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]
