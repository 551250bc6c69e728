"""The clean process that loaders are forked from.

A rank has the threads of CUDA, NCCL and gloo. A fork would inherit their locks without them, and could wait for ever.
"""

import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker

from uwfmil.core.machine import cores
from uwfmil.pretrain.methods.registry import PRETEXTS
from uwfmil.pretrain.settings import Pretraining

SLURM_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)


def loader_count(settings: Pretraining) -> int:
    return min(settings.workers, cores() - 1)


def start_fork_server() -> None:
    """Returns at once, and does nothing the second time. The server imports for some seconds, so call it early."""
    methods = [entry.class_path.partition(":")[0] for entry in PRETEXTS.values()]
    multiprocessing.set_forkserver_preload(["uwfmil.pretrain.feed.batches", "webdataset.tariterators", *methods])
    # Starting the tracker lifts a block on SIGTERM, so it cannot be left for the server to start.
    with _slurm_signals_blocked():
        resource_tracker.ensure_running()
    with _slurm_signals_blocked():
        forkserver.ensure_running()


@contextmanager
def _slurm_signals_blocked() -> Iterator[None]:
    """Slurm signals every process of a job, but a rank needs its loaders until it has finished its step and saved.

    A process that starts here inherits the block, as do the loaders that it forks and every thread of theirs.
    """
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
