"""A study's [grid]: a variant for each combination of the values that it lists."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.method import Method
from uwfmil.report.results.selection import SELECTED
from uwfmil.workflows.sweep.settings import Variant

MAX_COMBINATIONS = 500


def grid_size(grid: Json) -> int:
    """The number of combinations, without making them."""
    axes = _axes(grid)
    if not axes:
        return 0
    size = math.prod(len(values) for values in axes.values())
    if size > MAX_COMBINATIONS:
        raise InputError(f"The grid has {size:,} combinations, over the limit of {MAX_COMBINATIONS}; try fewer.")
    return size


def grid_variants(grid: Json, taken_names: Collection[str]) -> dict[str, Variant]:
    """Each is named for its values, like learning_rate=0.001,dropout=0."""
    if not grid_size(grid):
        return {}
    axes = _axes(grid)
    labels = [setting.rpartition(".")[2] for setting in axes]
    if len(set(labels)) < len(labels):  # such as images.size and tiles.size
        labels = list(axes)

    variants = {}
    for values in itertools.product(*axes.values()):
        name = ",".join(f"{label}={str(value).lower()}" for label, value in zip(labels, values, strict=True))
        settings = dict(zip(axes, values, strict=True))
        variants[name] = validated(Variant, nested(settings), "grid")

    clashes = {SELECTED, *variants}.intersection(taken_names)
    if clashes:
        raise InputError(f"variants.{min(clashes)} has a name that the grid needs; rename it.")
    return variants


def _axes(table: Json, prefix: str = "") -> dict[str, list[Any]]:
    """The values to try, by dotted setting. TOML reads "head.epochs" as one key, and head.epochs as a table."""
    axes: dict[str, list[Any]] = {}
    for name, values in table.items():
        setting = prefix + name
        if isinstance(values, dict):
            axes |= _axes(values, f"{setting}.")
            continue
        if setting != "recipe" and setting.partition(".")[0] not in Method.model_fields:
            sections = listed(Method.model_fields)
            raise InputError(f"The grid cannot vary {setting}; give recipe, or a setting of {sections}.")
        if not isinstance(values, list) or not values:
            raise InputError(f"grid.{setting} is not a list of values to try; write it like [0.001, 0.0001].")
        axes[setting] = values
    return axes
