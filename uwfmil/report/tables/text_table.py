"""A table of text, written as CSV, Markdown and LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uwfmil.core.files import write_text
from uwfmil.core.spreadsheet import write_csv

LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\\": r"\textbackslash{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "−": "$-$", "\n": " "},
}


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", " ".join(text.split()))


@dataclass
class TextTable:
    name: str
    title: str
    header: list[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    labels: int = 1  # how many columns on the left are names, not numbers
    bold: set[tuple[int, int]] = field(default_factory=set)

    def write(self, folder: Path, stem: str) -> None:
        write_csv(folder / f"{stem}.csv", self.header, (dict(zip(self.header, row, strict=True)) for row in self.rows))
        write_text(folder / f"{stem}.md", self.markdown())
        write_text(folder / f"{stem}.tex", self.latex())

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        rows = [
            [bold % escape(cell) if (r, c) in self.bold else escape(cell) for c, cell in enumerate(row)]
            for r, row in enumerate(self.rows)
        ]
        return [[escape(cell) for cell in self.header], *rows]

    def markdown(self) -> str:
        header, *rows = self._cells(markdown_text, "**%s**")
        rule = ["---" if column < self.labels else "--:" for column in range(len(header))]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def latex(self) -> str:
        cells = self._cells(lambda text: "".join(LATEX.get(sign, sign) for sign in text), r"\textbf{%s}")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        return "\n".join(
            [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", "\\end{tabular}\n"]
        )
