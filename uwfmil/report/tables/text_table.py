"""A table of text, written as CSV, Markdown and LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uwfmil.core.files import write_text
from uwfmil.core.spreadsheet import write_csv

LATEX_ESCAPES = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "\n": " ",
}


def markdown_text(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", one_line)


def latex_text(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(sign, sign) for sign in text)


@dataclass
class TextTable:
    """A table of the report, with its cells already formatted. One with no rows is not shown."""

    name: str  # for its files
    title: str
    header: list[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    labels: int = 1  # how many columns on the left are names, not numbers
    bold: set[tuple[int, int]] = field(default_factory=set)  # row and column

    def write(self, folder: Path, stem: str) -> None:
        records = [dict(zip(self.header, row, strict=True)) for row in self.rows]
        write_csv(folder / f"{stem}.csv", self.header, records)
        write_text(folder / f"{stem}.md", self.markdown())
        write_text(folder / f"{stem}.tex", self.latex())

    def markdown(self) -> str:
        header, *rows = self._escaped(markdown_text, bold="**%s**")
        rule = ["---"] * self.labels + ["--:"] * (len(header) - self.labels)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def latex(self) -> str:
        header, *rows = (" & ".join(row) + r" \\" for row in self._escaped(latex_text, bold=r"\textbf{%s}"))
        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def _escaped(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The header, and then the rows."""
        rows = [list(map(escape, row)) for row in self.rows]
        for row, column in self.bold:
            rows[row][column] = bold % rows[row][column]
        return [list(map(escape, self.header)), *rows]
