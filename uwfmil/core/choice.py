"""Picks out the rows of one data set, encoder, variant and target, or says which flag would."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from uwfmil.core.errors import InputError, choices, listed

Row = TypeVar("Row", bound=Mapping[str, Any])
Choice = Mapping[str, str | None]  # the wanted dataset, encoder, variant and target; None where the user named none


def select_rows(rows: Sequence[Row], choice: Choice, source: str = "sweep") -> list[Row]:
    """A column may go unnamed where only one value is left in it. `source` is what messages call the rows' origin."""
    selected = list(rows)
    for column, wanted in choice.items():
        values = list(dict.fromkeys(row.get(column, "") for row in selected))
        if column == "target" and values == [""]:
            continue  # the one target has no name to choose it by
        if wanted is None and column == "variant":
            wanted = values[0]  # the study's own settings come first
        if wanted is None:
            if len(values) > 1:
                raise InputError(
                    f"This {source} has more than one {column} ({listed(values)}); choose with --{column}."
                )
            continue
        if wanted not in values:
            raise InputError(f"This {source} has no {column} {wanted}; {choices(wanted, values)}.")
        selected = [row for row in selected if row.get(column) == wanted]
    return selected
