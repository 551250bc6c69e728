"""Harrell's C, under many weightings at once and without looking at every pair."""

import numpy as np

from uwfmil.core.arrays import Array


def concordance(outcomes: Array, risks: Array, weights: Array) -> Array:
    """Of the pairs of an event and an example that outlasted it, the share in which the event has the higher risk.

    Equal risks count half. Two events at one time are no pair. `weights` is [weightings, examples], and the result
    is [weightings], with NaN where there is no pair.
    """
    order, events, outlasted_by = _outlasting(outcomes)
    weights = np.ascontiguousarray(weights.T)  # [examples, weightings], so that an example's weights lie together
    _, ranks = np.unique(risks, return_inverse=True)

    def pairs(members: Array, firsts: Array, starts: Array, ends: Array) -> Array:
        """The weight of the pairs between each of `firsts` and its own `members[start:end]`."""
        totals = np.zeros((len(members) + 1, weights.shape[1]))
        np.cumsum(weights[members], axis=0, out=totals[1:])
        return np.einsum("ew,ew->w", weights[firsts], totals[ends] - totals[starts])

    starts = np.zeros_like(outlasted_by)
    ends = outlasted_by
    comparable = pairs(order, events, starts, ends)

    # Ranks are compared a bit at a time, from the highest: a wavelet matrix. For each event, order[start:end] are
    # those that outlasted it and whose ranks have so far matched its own.
    concordant = np.zeros(weights.shape[1])
    for bit in reversed(range(int(ranks.max()).bit_length())):
        has_bit = (ranks >> bit) & 1 == 1
        is_low = ~has_bit[order]
        lows = order[is_low]
        lows_before = np.r_[0, is_low.cumsum()]
        is_high = has_bit[events]
        concordant += pairs(lows, events[is_high], lows_before[starts[is_high]], lows_before[ends[is_high]])

        # The lows move to the front, and each event follows those that have the same bit as it.
        order = np.r_[lows, order[~is_low]]
        starts = np.where(is_high, len(lows) + starts - lows_before[starts], lows_before[starts])
        ends = np.where(is_high, len(lows) + ends - lows_before[ends], lows_before[ends])

    tied = pairs(order, events, starts, ends)
    with np.errstate(invalid="ignore"):
        return (concordant + tied / 2) / comparable


def has_comparable_pair(outcomes: Array) -> bool:
    """Whether C is defined."""
    _, _, outlasted_by = _outlasting(outcomes)
    return bool(outlasted_by.any())


def _outlasting(outcomes: Array) -> tuple[Array, Array, Array]:
    """The examples from the longest lasting down; those with an event; and how many of the first outlasted each."""
    times, is_event = outcomes.T
    _, time_numbers = np.unique(times, return_inverse=True)
    shortness = -2 * time_numbers + is_event  # at one time, the censored outlast the events
    order = np.argsort(shortness, kind="stable")
    events = order[is_event[order] == 1]
    return order, events, np.searchsorted(shortness[order], shortness[events])
