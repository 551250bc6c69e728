"""Kaplan and Meier's estimate under many weightings at once, so that its interval can come from resampling patients."""

import numpy as np

from uwfmil.core.arrays import Array


def product_limit(weights: Array, is_end: Array) -> Array:
    """The share that is left after each example, [weightings, examples]. The examples are in order of time."""
    remaining = weights[:, ::-1].cumsum(axis=1)[:, ::-1]  # with each example's own
    ending = np.divide(weights * is_end, remaining, out=np.zeros(weights.shape), where=remaining > 0)
    return np.cumprod(1 - ending, axis=1)


def event_free_shares(outcomes: Array, at: Array, weights: Array) -> Array:
    """[weightings, times in `at`]"""
    times, is_event = outcomes.T
    order = np.lexsort((-is_event, times))  # at one time, the censored outlast the events
    shares = np.column_stack([np.ones(len(weights)), product_limit(weights[:, order], is_event[order])])
    return shares[:, np.searchsorted(times[order], at, side="right")]
