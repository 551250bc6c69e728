"""This process's place among the ranks, and how they agree."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, distributed

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.machine import has_bf16, resolve_device
from uwfmil.core.messages import counted
from uwfmil.pretrain.settings import Pretraining


def pretraining_precision(asked: str, device: torch.device) -> str:
    if asked == "fp16" and device.type == "cpu":
        raise InputError('fp16 needs a GPU; set precision to "bf16" or "fp32".')
    if asked != "auto":
        return asked
    return "fp32" if device.type == "cpu" else "bf16" if has_bf16(device) else "fp16"


def summed_on_device(values: Tensor) -> Tensor:
    """Over the ranks, without the host waiting for it."""
    if distributed.is_initialized():
        values = values.clone()
        distributed.all_reduce(values)
    return values


def take_own_gpu() -> None:
    """Some sites show each task only its own GPU. accelerate takes a rank's place on its node for the GPU's number."""
    if torch.cuda.device_count() == 1 and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        os.environ["LOCAL_RANK"] = "0"
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # NCCL would try to open the GPUs that are hidden
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


class Ranks:
    def __init__(self, settings: Pretraining, device: str, expected: int, folder: Path) -> None:
        kind = resolve_device(device)
        if kind.type == "cuda":
            take_own_gpu()
        self.precision = pretraining_precision(settings.precision, kind)
        self.accelerator = Accelerator(
            cpu=kind.type == "cpu",
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            log_with=settings.tracker,
            project_dir=folder,
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )
        self.rank, self.count = self.accelerator.process_index, self.accelerator.num_processes
        self.device = self.accelerator.device
        if self.count != expected:  # unconnected ranks would each train alone, and say nothing
            raise WorkError(f"{expected} ranks were started and {self.count} connected; check the job's log.")
        # Agreeing through the CPU never makes the host wait for a GPU.
        self._hosts: Any = distributed.new_group(backend="gloo") if self.count > 1 else None
        if kind.type == "cuda":
            self.require_own(f"{socket.gethostname()} {torch.cuda.get_device_properties(self.device).uuid}")

    def require_own(self, gpu: str) -> None:
        everyone = [gpu] * self.count
        if self._hosts is not None:
            distributed.all_gather_object(everyone, gpu, group=self._hosts)
        if (found := len(set(everyone))) < self.count:
            raise InputError(
                f"{self.count} ranks have {counted(found, 'GPU')} between them; check how the profile asks for GPUs."
            )

    def summed(self, values: Tensor) -> Tensor:
        """In place, on the CPU."""
        if self._hosts is not None:
            distributed.all_reduce(values, group=self._hosts)
        return values

    def total(self, values: Sequence[float]) -> list[float]:
        return self.summed(torch.tensor(values, dtype=torch.float64)).tolist()

    def first(self, values: Sequence[float]) -> list[float]:
        """The first rank's."""
        return self.total(values if self.rank == 0 else [0.0] * len(values))

    def meet(self) -> None:
        self.total([0])
