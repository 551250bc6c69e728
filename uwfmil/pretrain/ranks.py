"""The processes that train together, called ranks: their devices, their precision, and sums across them."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, distributed

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.machine import has_fast_bf16, resolve_device
from uwfmil.core.messages import counted
from uwfmil.pretrain.settings import Pretraining

Value = TypeVar("Value")


class Ranks:
    """This process's view of all the ranks. Every rank must call the methods that sum, and in the same order."""

    def __init__(self, settings: Pretraining, device: str, expected: int, folder: Path) -> None:
        # Before any kernel, even the one that tries the GPU: it would run on GPU 0, and leave a context there.
        if device != "cpu" and torch.cuda.is_available():
            take_own_gpu()
        kind = resolve_device(device)
        self.precision = pretraining_precision(settings.precision, kind)
        self.accelerator = Accelerator(
            cpu=kind.type == "cpu",
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            log_with=settings.tracker,
            project_dir=folder,
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )
        self.rank = self.accelerator.process_index
        self.count = self.accelerator.num_processes
        self.device = self.accelerator.device
        if self.count != expected:  # unconnected ranks would each train alone, and say nothing
            raise WorkError(f"{expected} ranks were started and {self.count} connected; check the job's log.")

        # Small numbers are summed through the CPUs, which never makes the host wait for a GPU.
        self._cpu_group: Any = None
        if self.count > 1:
            self._cpu_group = distributed.new_group(backend="gloo")
        if kind.type == "cuda":
            self.require_own_gpu(f"{socket.gethostname()} {torch.cuda.get_device_properties(self.device).uuid}")

    def require_own_gpu(self, gpu: str) -> None:
        distinct = len(set(self.gather(gpu)))
        if distinct < self.count:
            raise InputError(
                f"{self.count} ranks have {counted(distinct, 'GPU')} between them; check how the profile asks for GPUs."
            )

    def gather(self, value: Value) -> list[Value]:
        """Each rank's, in their order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=self._cpu_group)
        return values

    def sum_tensor(self, values: Tensor) -> Tensor:
        """In place, on the CPU."""
        if self.count > 1:
            distributed.all_reduce(values, group=self._cpu_group)
        return values

    def sum_each(self, values: Sequence[float]) -> list[float]:
        return self.sum_tensor(torch.tensor(values, dtype=torch.float64)).tolist()

    def on_any_rank(self, flag: bool) -> bool:
        return self.sum_each([flag])[0] > 0

    def from_first_rank(self, values: Sequence[float]) -> list[float]:
        """Ranks can round differently, and all must come to the same decision."""
        if self.rank != 0:
            values = [0.0] * len(values)
        return self.sum_each(values)

    def barrier(self) -> None:
        self.sum_each([0])


def sum_on_device(values: Tensor) -> Tensor:
    """The sum over the ranks, without the host waiting for it."""
    if distributed.is_initialized():
        values = values.clone()
        distributed.all_reduce(values)
    return values


def pretraining_precision(asked: str, device: torch.device) -> str:
    if asked == "fp16" and device.type == "cpu":
        raise InputError('fp16 needs a GPU; set precision to "bf16" or "fp32".')
    if asked != "auto":
        return asked
    if has_fast_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def take_own_gpu() -> None:
    """accelerate takes a rank's number on its node for its GPU's. But some sites show each task only its own GPU."""
    if torch.cuda.device_count() == 1 and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        os.environ["LOCAL_RANK"] = "0"
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # NCCL would try to open the GPUs that are hidden
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
