"""The variables through which a shell steers Slurm's commands, and which of them we let through."""

import os
from collections.abc import Collection, Mapping

from uwfmil.core.errors import InputError

CLUSTER_VARIABLES = ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")
# sbatch puts these above a script's own lines, and ours must hold.
OURS = {
    "JOB_NAME",
    "ARRAY_INX",
    "SIGNAL",
    "OUTPUT",
    "ERROR",
    "OPEN_MODE",
    "TIMELIMIT",
    "WAIT",
    "NO_REQUEUE",
    "CLUSTERS",
}
OURS |= {"GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "CPUS_PER_GPU", "TRES_PER_TASK"}
MEMORY = {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"}


def sbatch_variables(options: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Those that are passed on to a script with these options, and the names of those that would override it."""
    taken = OURS | {option.upper().replace("-", "_") for option in options}
    taken |= MEMORY if {"mem", "mem-per-cpu"}.intersection(options) else set()
    found = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
    kept = {name: value for name, value in found.items() if name.removeprefix("SBATCH_") not in taken}
    return kept, sorted(found.keys() - {*kept, *CLUSTER_VARIABLES})


def chosen_cluster(options: Mapping[str, object]) -> str:
    """Empty for the one that this node belongs to."""
    name = str(options.get("clusters") or next(filter(None, map(os.environ.get, CLUSTER_VARIABLES)), ""))
    if "," in name or name == "all":
        raise InputError(f"Jobs that wait for each other need one cluster, and not {name}; set sbatch.clusters to one.")
    return name


def for_queries() -> dict[str, str]:
    """A user's SQUEUE_PARTITION and its like would hide our jobs from us."""
    hiding = ("SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(hiding)}
