"""Generated outcomes, from a known hazard."""

import numpy as np


def outcomes_for(risks, rng, tied=False, lost=2.0):
    """Exponential times, censored at random with a mean of `lost`. With `tied`, they are seen at regular visits."""
    event_times = rng.exponential(np.exp(-risks))
    censoring_times = rng.exponential(lost, len(risks))
    if tied:
        event_times = np.ceil(4 * event_times) / 4
        censoring_times = np.ceil(4 * censoring_times) / 4
    return np.column_stack([np.minimum(event_times, censoring_times), event_times <= censoring_times])
