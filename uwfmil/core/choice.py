"""Picks out one data set, encoder, variant and target, or says how to."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from uwfmil.core.errors import InputError, choices, listed

Row = TypeVar("Row", bound=Mapping[str, Any])
Choice = Mapping[str, str | None]  # dataset, encoder, variant and target; None where there is no need to say


def select_rows(rows: Sequence[Row], choice: Choice, whole: str = "sweep") -> list[Row]:
    chosen = list(rows)
    for column, wanted in choice.items():
        found = list(dict.fromkeys(row.get(column, "") for row in chosen))
        if wanted is None and column == "variant":
            wanted = found[0]  # the study's own settings come first
        if wanted is None and len(found) > 1:
            raise InputError(f"This {whole} has more than one {column} ({listed(found)}); choose with --{column}.")
        if column == "target" and found == [""]:
            continue  # the one target has no name to choose it by
        if wanted is not None and wanted not in found:
            raise InputError(f"This {whole} has no {column} {wanted}; {choices(wanted, found)}.")
        chosen = [row for row in chosen if wanted in (None, row.get(column))]
    return chosen
