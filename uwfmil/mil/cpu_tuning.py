"""What a CPU needs to tune a whole encoder: faster convolutions, and a limit on its memory.

A GPU that runs out of memory says so, and the step is tried again with fewer tiles. A CPU's process is killed instead.
"""

import torch
from torch import Tensor

from uwfmil.core.machine import keep_all_freed_memory
from uwfmil.encoders.whole import MIN_TILES_FOR_BATCH_NORM, WholeNetwork
from uwfmil.mil.winograd import use_training_winograd

# For what a pass keeps for its gradients. It is not what happens to be free, since batch norms would then give
# another result on a busier machine.
MAX_KEPT_BYTES = 3e9


def speed_up(tuned: WholeNetwork) -> None:
    keep_all_freed_memory()
    if tuned.dtype == torch.float32:  # Winograd's transforms need more digits than bf16 has
        use_training_winograd(tuned.module)


def tiles_that_fit(tuned: WholeNetwork) -> int:
    """How many can train at once. Ask in evaluation mode, where the trial changes nothing."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in tuned.parameters()}
    kept = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage

    size = tuned.network.size
    with tuned.without_flips(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        tuned(torch.zeros(1, 3, size, size, dtype=torch.uint8))
    bytes_for_a_tile = sum(storage.nbytes() for storage in kept.values())
    least = MIN_TILES_FOR_BATCH_NORM if tuned.batch_norms else 1
    return max(least, int(MAX_KEPT_BYTES // bytes_for_a_tile))
