"""Chooses among blocks of features for a ridge regression, by leaving out one patient at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.stats.ridge import PENALTIES, floored, groups_by_size

MIN_STANDARD_ERRORS = 2.0  # by which a change must lower the error. Of a dozen that are tried, some gain less by luck
INTERCEPT = 1e3  # added to a kernel, it fits an intercept that is all but unpenalised

Traits = Mapping[str, str]  # what a block is, such as {"view": "colour", "depth": "depth 2"}
Option = tuple[str, ...]  # the values of one trait that are kept
Choice = dict[str, Option]  # by trait


class _Trial(NamedTuple):
    """How some blocks did, under the penalty that suits them."""

    choice: Choice
    penalty: int  # its index in PENALTIES
    errors: Array  # [patients]: each one's sum of squared held-out errors


def is_chosen(traits: Traits, choice: Choice) -> bool:
    return all(traits[trait] in option for trait, option in choice.items())


def choose_blocks(
    blocks: Sequence[Array],
    traits: Sequence[Traits],
    options: Mapping[str, Sequence[Option]],
    wanted: Array,
    groups: Array,
) -> Choice:
    """Each block is [examples, width], and `wanted` is [examples, outputs].

    It starts from each trait's first option, and then tries the other options of one trait at a time. The chosen
    blocks count alike, whatever their widths.
    """
    kernels = [_kernel(block) for block in blocks]
    members = groups_by_size(groups)
    centred = wanted - wanted.mean(axis=0)

    def trial(choice: Choice, penalty: int) -> _Trial:
        chosen = [kernel for kernel, own in zip(kernels, traits, strict=True) if is_chosen(own, choice)]
        kernel = sum(chosen, np.zeros(chosen[0].shape)) / len(chosen)
        return _Trial(choice, *_best_penalty(kernel, centred, members, penalty))

    best = trial({trait: own[0] for trait, own in options.items()}, penalty=int(np.searchsorted(PENALTIES, 1)))
    for trait, (_, *others) in options.items():
        choices = [best.choice | {trait: option} for option in others]
        trials = [trial(choice, best.penalty) for choice in choices if any(is_chosen(own, choice) for own in traits)]
        better = [each for each in trials if _is_clearly_better(each, best)]
        best = min(better, key=lambda each: each.errors.sum(), default=best)
    return best.choice


def _kernel(block: Array) -> Array:
    """[examples, examples]: the mean product of their standardised features."""
    standardised = (block - block.mean(axis=0)) / floored(block.std(axis=0))
    return standardised @ standardised.T / block.shape[1]


def _is_clearly_better(trial: _Trial, other: _Trial) -> bool:
    gains = other.errors - trial.errors
    standard_error = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > MIN_STANDARD_ERRORS * standard_error)


def _best_penalty(kernel: Array, wanted: Array, members: Sequence[Array], start: int) -> tuple[int, Array]:
    """Walks downhill from `start`, two penalties at a time. The final fit tries them all."""
    best = start
    errors = held_out_errors(kernel, wanted, members, PENALTIES[start])
    for step in (2, -2):
        while 0 <= best + step < len(PENALTIES):
            tried = held_out_errors(kernel, wanted, members, PENALTIES[best + step])
            if tried.sum() >= errors.sum():
                break
            best += step
            errors = tried
        if best != start:
            break
    return best, errors


def held_out_errors(kernel: Array, wanted: Array, members: Sequence[Array], penalty: float) -> Array:
    """Each group's sum of squared errors, had it been left out. `members` is from `groups_by_size`.

    With P the inverse of the penalised kernel, a group's errors are its own block of P, inverted, times its rows of PY.
    """
    from scipy.linalg import cholesky, lapack

    penalised = kernel + INTERCEPT
    penalised[np.diag_indices_from(penalised)] += penalty
    root, _ = lapack.dtrtri(cholesky(penalised.T, lower=True, overwrite_a=True), lower=True, overwrite_c=True)
    root = root.T  # P is root @ root.T
    weights = root @ (root.T @ wanted)
    sums = []
    for rows in members:
        own = root[rows]  # [groups, size, examples]
        errors = np.linalg.solve(own @ own.transpose(0, 2, 1), weights[rows])
        sums.append((errors**2).sum(axis=(1, 2)))
    return np.concatenate(sums)
