"""Fits the head of the recipe best: it chooses among blocks of features, and then fits a linear layer to those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import chunks
from uwfmil.encoders.feature_blocks import HALF_SIZE_GREY, FeatureBlock, block_columns
from uwfmil.mil.examples import BagSource
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Fitted, Problem
from uwfmil.mil.ridge import adopt_linear_fit
from uwfmil.stats.ridge import floored, sample_whole_groups
from uwfmil.stats.selection import Option, Traits, choose_blocks, is_chosen

MAX_SAMPLE = 2000  # examples that the choice is made on. Its time grows as their cube
MAX_WIDTH = 4096  # where there are more examples and more features than this, blocks are cut to principal components
READ_AT_ONCE = 512  # examples


class _Block(NamedTuple):
    """Some columns of a bag's vector, which were all made in one way."""

    traits: Traits
    columns: slice


class _Scaling(NamedTuple):
    """Standardises a chosen block, so that it counts as much as any other."""

    columns: slice
    factors: Array  # [width]
    axes: Array | None  # [width, components], where only those are kept

    @property
    def width(self) -> int:
        return len(self.factors) if self.axes is None else self.axes.shape[1]

    def apply(self, vectors: Array) -> Array:
        scaled = vectors[:, self.columns] * self.factors
        return scaled if self.axes is None else scaled @ self.axes

    def undo(self, weight: Array) -> Array:
        """From [outputs, width] weights on what `apply` gives, to weights on the block as it was."""
        if self.axes is not None:
            weight = weight @ self.axes.T
        return weight * self.factors


def fit_by_selection(model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> Fitted:
    """As in ridge regression, the validation examples train too. What is not chosen has a weight of zero."""
    target = problem.target
    rows = np.concatenate([problem.train.rows, problem.val.rows])
    labels = np.concatenate([problem.train.labels, problem.val.labels])
    groups = problem.groups[rows]

    sample = sample_whole_groups(groups, MAX_SAMPLE)
    vectors = model.vectors(bags.read(rows[sample]))
    blocks = _blocks_of_vector(model, bags.feature_blocks(rows[0]))
    traits = [block.traits for block in blocks]
    wanted = target.least_squares_loss().wanted(labels)[sample]
    columns = [vectors[:, block.columns] for block in blocks]
    choice = choose_blocks(columns, traits, _options(traits), wanted, groups[sample])

    chosen = [block for block in blocks if is_chosen(block.traits, choice)]
    scalings = _scalings(vectors, [block.columns for block in chosen], len(rows))

    def read_scaled(indices: Array) -> Array:
        pieces = []
        for piece in chunks(indices.tolist(), READ_AT_ONCE):
            own = vectors[piece] if len(sample) == len(rows) else model.vectors(bags.read(rows[piece]))
            pieces.append(np.hstack([scaling.apply(own) for scaling in scalings]))
        return np.concatenate(pieces)

    ridge = target.fit_linear(read_scaled, labels, groups, standardise=False)
    weight = np.zeros((len(ridge.weight), vectors.shape[1]))
    ends = np.cumsum([scaling.width for scaling in scalings])
    for scaling, own in zip(scalings, np.split(ridge.weight, ends[:-1], axis=1), strict=True):
        weight[:, scaling.columns] = scaling.undo(own)

    fitted = adopt_linear_fit(model, ridge._replace(weight=weight), labels, problem)
    kept = {trait: list(_values([block.traits for block in chosen], trait)) for trait in choice}
    return fitted._replace(about=fitted.about | {"chosen": kept})


def _blocks_of_vector(model: MilModel, feature_blocks: Sequence[FeatureBlock]) -> list[_Block]:
    """A bag's vector has every block of a tile's features, once for each pooling over the tiles."""
    if not feature_blocks:
        feature_blocks = [FeatureBlock("as it is", "embedding", "mean", len(model.head.centre))]
    tile_poolings = model.head.settings.pooling.split("-")  # mean-max is two
    pooled = [(block, over_tiles) for over_tiles in tile_poolings for block in feature_blocks]
    blocks = []
    for (block, over_tiles), columns in zip(pooled, block_columns([block for block, _ in pooled]), strict=True):
        traits = {
            "cells": block.pooling,
            "depth": block.depth,
            "view": block.view,
            "tiles": over_tiles,
            "encoder": str(block.encoder),
        }
        blocks.append(_Block(traits, columns))
    return blocks


def _values(traits: Sequence[Traits], trait: str) -> Option:
    return tuple(dict.fromkeys(own[trait] for own in traits))


def _options(traits: Sequence[Traits]) -> dict[str, list[Option]]:
    """By trait, in the order in which they are tried. The first option is kept unless another is clearly better."""

    def all_then_each(trait: str) -> list[Option]:
        values = _values(traits, trait)
        return [values, *((value,) for value in values)]

    depths = tuple(sorted(_values(traits, "depth")))  # an embedding comes last
    deepest = [depths[start:] for start in range(len(depths))]
    shallowest = [depths[:end] for end in range(2, len(depths))]
    full_size = tuple(view for view in _values(traits, "view") if view != HALF_SIZE_GREY)
    options = {
        "cells": [("mean",), *all_then_each("cells")],
        "depth": deepest + shallowest,
        "view": [full_size, *all_then_each("view")],
        "tiles": all_then_each("tiles"),
        "encoder": all_then_each("encoder"),
    }
    return {trait: list(dict.fromkeys(own)) for trait, own in options.items()}


def _scalings(vectors: Array, chosen: Sequence[slice], examples: int) -> list[_Scaling]:
    """From a sample's vectors. Together they give features whose mean variance is about 1, as the penalties expect."""
    widths = [columns.stop - columns.start for columns in chosen]
    is_too_large = min(sum(widths), examples) > MAX_WIDTH
    kept_widths = [min(width, MAX_WIDTH // len(chosen)) if is_too_large else width for width in widths]
    scalings = []
    for columns, width, kept in zip(chosen, widths, kept_widths, strict=True):
        block = vectors[:, columns]
        factors = (sum(kept_widths) / len(chosen) / width) ** 0.5 / floored(block.std(axis=0))
        axes = None
        if kept < width:
            scaled = (block - block.mean(axis=0)) * factors
            _, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
            axes = eigenvectors[:, -kept:]
        scalings.append(_Scaling(columns, factors, axes))
    return scalings
