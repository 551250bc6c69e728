"""Times several things in turn, so that a machine whose speed drifts is unfair to none of them."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def in_turns(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each one's median seconds, after a round to warm up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]
