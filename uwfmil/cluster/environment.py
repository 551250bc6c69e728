"""The environment variables that steer Slurm's commands, and which of them we let through."""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from uwfmil.core.errors import InputError

CLUSTER_VARIABLES = ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")

# An SBATCH_* variable overrides a script's own #SBATCH line. These would change what uwfmil itself sets.
JOB_VARIABLES = {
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
GPU_VARIABLES = {"GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "CPUS_PER_GPU", "TRES_PER_TASK"}
MEMORY_VARIABLES = {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"}


class SbatchVariables(NamedTuple):
    """The SBATCH_* variables of this environment, sorted by whether a job may have them."""

    passed_on: dict[str, str]
    ignored: list[str]  # the names of those that would override the script


def sbatch_variables(options: Collection[str]) -> SbatchVariables:
    """For a script that sets these sbatch options."""
    set_by_script = JOB_VARIABLES | GPU_VARIABLES | {option.upper().replace("-", "_") for option in options}
    if "mem" in options or "mem-per-cpu" in options:
        set_by_script |= MEMORY_VARIABLES

    variables = SbatchVariables({}, [])
    for name, value in sorted(os.environ.items()):
        if not name.startswith("SBATCH_"):
            continue
        if name.removeprefix("SBATCH_") not in set_by_script:
            variables.passed_on[name] = value
        elif name not in CLUSTER_VARIABLES:  # `chosen_cluster` obeys that one
            variables.ignored.append(name)
    return variables


def chosen_cluster(options: Mapping[str, object]) -> str:
    """The cluster that the sbatch options or the environment name. Empty for the one that this node belongs to."""
    candidates = [options.get("clusters"), *(os.environ.get(variable) for variable in CLUSTER_VARIABLES)]
    name = next((str(candidate) for candidate in candidates if candidate), "")
    if "," in name or name == "all":
        raise InputError(f"Jobs that wait for each other need one cluster, and not {name}; set sbatch.clusters to one.")
    return name


def query_environment() -> dict[str, str]:
    """For squeue, sacct and scancel. A user's SQUEUE_PARTITION and its like would hide our jobs from us."""
    filters = ("SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(filters)}
