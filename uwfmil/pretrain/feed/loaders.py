"""The processes that decode images and draw views for a rank, called loaders."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from uwfmil.core.errors import WorkError, first_line
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.pretrain.feed.fork_server import start_fork_server
from uwfmil.pretrain.methods.pretext import Batch

PIECES_AHEAD = 8  # for each loader. With small batches, many of its pieces are empty

Pieces = Iterator[Batch | None]  # one loader's part of each batch in turn, or None where it has none
Stream = Callable[[], Pieces]  # it is pickled, and called in its loader


def run_in_loaders(streams: Sequence[Stream], pin_memory: bool, fork: bool) -> Pieces:
    """Takes a piece from each stream in turn. Each runs in a loader of its own; without `fork`, the one runs here."""
    if not fork:
        loader = DataLoader(_Streams(streams), batch_size=None, pin_memory=pin_memory)
    else:
        start_fork_server()
        loader = DataLoader(
            _Streams(streams),
            batch_size=None,
            pin_memory=pin_memory,
            num_workers=len(streams),
            worker_init_fn=_set_up_loader,
            prefetch_factor=PIECES_AHEAD,
            multiprocessing_context="forkserver",
        )
    for piece in loader:
        if isinstance(piece, str):
            raise WorkError(piece)
        yield piece


class _Streams(IterableDataset[Batch | str | None]):
    """A stream for each loader. A loader that fails yields the cause, as text."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams

    def __iter__(self) -> Iterator[Batch | str | None]:
        worker = get_worker_info()
        if worker is None:
            yield from self.streams[0]()
            return
        # torch would raise an error again in the rank, with the cause buried at the end of a traceback.
        try:
            for piece in self.streams[worker.id]():
                if piece is not None:
                    _move_to_shared_memory(piece)
                yield piece
        except WorkError as error:
            yield str(error)
        except Exception as error:
            traceback.print_exc()
            yield f"A loader failed with {type(error).__name__}: {first_line(error)}"


def _move_to_shared_memory(piece: Batch) -> None:
    """torch does this in a background thread, where a full /dev/shm loses the piece and leaves the rank waiting."""
    for tensor in (*piece.views.values(), piece.weight, piece.slots):
        tensor.share_memory_()


def _set_up_loader(_: int) -> None:
    reuse_freed_memory()
    if sys.platform == "linux":
        threading.Thread(target=_end_with_the_rank, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # no Slurm here, and no sigtimedwait on macOS


def _end_with_the_rank() -> None:
    """A loader inherits a block on SIGTERM from the fork server, so that Slurm's does not end it.

    The rank's own must: when Python exits, it sends one to each loader and waits for it.
    """
    rank = multiprocessing.parent_process()
    assert rank
    while rank.is_alive():
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received and received.si_pid == rank.pid:
            break
    os._exit(0)  # torch takes any other status for a crash
