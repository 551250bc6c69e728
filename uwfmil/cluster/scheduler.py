"""Slurm's own commands. submitit submits, but its view of a job's state is not to be trusted."""

import getpass
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from uwfmil.cluster.environment import for_queries
from uwfmil.core.errors import InputError, WorkError

ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
ENDED |= {"PREEMPTED", "TIMEOUT"}


class NoAnswer(WorkError):
    """The state of the jobs is unknown, which is not the same as lost."""


class Queued(NamedTuple):
    name: str
    id: str
    state: str
    reason: str

    @property
    def array(self) -> str:
        return self.id.partition("_")[0]

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.id.partition("_")[2] or 0)

    @property
    def is_stuck(self) -> bool:
        """Where a site ignores kill-on-invalid-dep, it would pend for ever."""
        return (self.state, self.reason) == ("PENDING", "DependencyNeverSatisfied")

    @property
    def alive(self) -> bool:
        return self.state not in ENDED and not self.is_stuck


def require_slurm() -> None:
    for command in ("sbatch", "squeue", "srun"):
        if not shutil.which(command):
            raise InputError(
                f"--slurm needs Slurm, and {command} is not on PATH; use a login node, or leave --slurm out."
            )


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=for_queries(), timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{command[0]} gave no answer ({error}); try again on a login node.") from None
    if done.returncode:
        raise NoAnswer(f"{command[0]} failed ({' '.join(done.stderr.split())}); try again later.")
    return done.stdout


def _run_on(cluster: str, program: str, *arguments: str) -> str:
    return _run(program, *([f"--clusters={cluster}"] if cluster else []), *arguments)


def queue(names: Collection[str], cluster: str) -> list[Queued]:
    """Each array element. A name finds a job whose id was never recorded, and outlives a reused id."""
    if not names:
        return []
    which = "--all", "--array", "--noheader", "--states=all", f"--name={','.join(names)}"
    text = _run_on(cluster, "squeue", *which, "--format=%j|%i|%T|%r")
    return [Queued(*fields) for fields in re.findall(r"(?m)^(\S+)\|(\d+(?:_\d+)?)\|(\w+)\|(.*)$", text)]


def final_states(job_ids: Collection[str], cluster: str) -> dict[str, str]:
    """From accounting, on the clusters that have it. A step's memory kill is not always its job's state."""
    if not job_ids:
        return {}
    try:
        text = _run_on(
            cluster, "sacct", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(job_ids)}"
        )
    except NoAnswer:
        return {}
    states: dict[str, str] = {}
    for line in text.splitlines():
        step, _, state = line.partition("|")
        if "." not in step or state.startswith("OUT_OF"):
            states[step.partition(".")[0]] = state.partition(" ")[0]
    return states


def max_array_size(cluster: str = "") -> int:
    config = _run_on(cluster, "scontrol", "show", "config")
    limits = [int(value) for value in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    return max(1, min(limits, default=1000))


def own_job_count(cluster: str) -> int:
    text = _run_on(cluster, "squeue", "--all", "--array", "--noheader", f"--user={getpass.getuser()}", "--format=%i")
    return len(re.findall(r"(?m)^\d+\S*\s*$", text))


def cancel(job_ids: Collection[str], cluster: str) -> None:
    if job_ids:
        _run_on(cluster, "scancel", *job_ids)


def set_dependency(job_id: str, dependency: str, cluster: str) -> None:
    _run_on(cluster, "scontrol", "update", f"JobId={job_id}", f"Dependency={dependency}")


def partitions() -> list[str]:
    return _run("sinfo", "--noheader", "--format=%P (%D nodes, GPUs: %G, limit: %l)").splitlines()
