"""A study's [grid] as variants."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError, listed
from uwfmil.method import Method
from uwfmil.report.results.selection import SELECTED
from uwfmil.workflows.sweep.settings import Study, Variant

MOST_COMBINATIONS = 500


def grid_variants(study: Study) -> dict[str, Variant]:
    """Each is named for its values, like learning_rate=0.001,dropout=0."""
    if not (axes := dict(_axes(study.grid))):
        return {}
    if (count := math.prod(map(len, axes.values()))) > MOST_COMBINATIONS:
        raise InputError(f"The grid has {count:,} combinations, over the limit of {MOST_COMBINATIONS}; try fewer.")
    short = [key.rpartition(".")[2] for key in axes]
    names, variants = short if len(set(short)) == len(short) else list(axes), {}
    for values in itertools.product(*axes.values()):
        name = ",".join(f"{key}={str(value).lower()}" for key, value in zip(names, values, strict=True))
        variants[name] = validated(Variant, nested(dict(zip(axes, values, strict=True))), "grid")
    if taken := study.variants.keys() & {SELECTED, *variants}:
        raise InputError(f"variants.{min(taken)} has a name that the grid needs; rename it.")
    return variants


def _axes(table: dict[str, Any], above: str = "") -> Iterator[tuple[str, list[Any]]]:
    """TOML reads "head.epochs" as one key, and head.epochs as a table."""
    for name, values in table.items():
        key = above + name
        if isinstance(values, dict):
            yield from _axes(values, f"{key}.")
        elif key != "recipe" and key.partition(".")[0] not in Method.model_fields:
            raise InputError(f"The grid cannot vary {key}; give recipe, or a setting of {listed(Method.model_fields)}.")
        elif not (isinstance(values, list) and values):
            raise InputError(f"grid.{key} is not a list of values to try; write it like [0.001, 0.0001].")
        else:
            yield key, values
