"""The processes that decode images and draw views for a rank, called loaders."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from uwfmil.core.errors import WorkError, first_line
from uwfmil.core.machine import cores
from uwfmil.pretrain.methods.pretext import Batch
from uwfmil.pretrain.settings import Pretraining

PIECES_AHEAD = 8  # for each loader. With small batches, many of its pieces are empty
SLURM_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)

Pieces = Iterator[Batch | None]  # one loader's part of each batch in turn, or None where it has none


def loader_count(settings: Pretraining) -> int:
    return min(settings.workers, cores() - 1)


def run_in_loaders(streams: list[Pieces], pin_memory: bool, fork: bool) -> Pieces:
    """Takes a piece from each stream in turn. Each runs in a loader of its own; without `fork`, the one runs here."""
    if not fork:
        loader = DataLoader(_Streams(streams), batch_size=None, pin_memory=pin_memory)
    else:
        loader = DataLoader(
            _Streams(streams),
            batch_size=None,
            pin_memory=pin_memory,
            num_workers=len(streams),
            worker_init_fn=_obey_only_the_rank,
            prefetch_factor=PIECES_AHEAD,
            multiprocessing_context="fork",
        )
    # A loader inherits the block, as does each thread that torch starts in it. Any thread without it would take the
    # rank's SIGTERM and ignore it, where it must wait to be read with its sender.
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        pieces = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
    for piece in pieces:
        if isinstance(piece, str):
            raise WorkError(piece)
        yield piece


class _Streams(IterableDataset[Batch | str | None]):
    """A generator for each loader, none of which has started. A loader that fails yields the cause, as text."""

    def __init__(self, streams: list[Pieces]) -> None:
        self.streams = streams

    def __iter__(self) -> Iterator[Batch | str | None]:
        worker = get_worker_info()
        if worker is None:
            yield from self.streams[0]
            return
        # torch would raise an error again in the rank, with the cause buried at the end of a traceback.
        try:
            for piece in self.streams[worker.id]:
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


def _obey_only_the_rank(_: int) -> None:
    """Slurm signals the loaders too, but their rank needs them until it has finished its step and saved.

    The rank's own SIGTERM must still end them: when Python exits, it sends one to each and waits for it.
    """
    for number in SLURM_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        threading.Thread(target=_end_with_the_rank, args=[os.getppid()], daemon=True).start()


def _end_with_the_rank(rank_pid: int) -> None:
    while os.getppid() == rank_pid:
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received and received.si_pid == rank_pid:
            break
    os._exit(0)  # torch takes any other status for a crash
