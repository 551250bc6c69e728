"""How many ranks a command starts, and on what."""

from typing import NamedTuple

from uwfmil.core.errors import InputError
from uwfmil.core.machine import gpu_names
from uwfmil.workflows.launch import Launch


class Hardware(NamedTuple):
    """The flags that say how many ranks to start."""

    gpus: int | None = None  # on each node
    processes: int | None = None  # on each node's CPUs
    nodes: int = 1

    @property
    def is_given(self) -> bool:
        return self != Hardware()

    @property
    def ranks(self) -> int:
        """On each node."""
        return self.gpus or self.processes or 1

    def choose_device(self, launch: Launch) -> str:
        device = launch.checked_device()
        wants_gpus = self.gpus or launch.device == "cuda"
        wants_cpus = self.processes or launch.device == "cpu"
        if wants_gpus and wants_cpus:
            raise InputError("--gpus N is for GPUs and --processes N for --device cpu; give one or the other.")
        if self.nodes > 1 and not launch.slurm:
            raise InputError("--nodes needs --slurm, which starts the ranks on the other nodes; add it.")
        if self.processes:
            return "cpu"
        if not self.gpus:
            return device
        if not launch.slurm and len(gpu_names()) < self.gpus:
            raise InputError(
                f"--gpus {self.gpus} was asked for, and torch sees {len(gpu_names())} here; "
                f"use --slurm, fewer, or --processes {self.gpus} for ranks on the CPU."
            )
        return "cuda"
