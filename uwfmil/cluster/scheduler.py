"""Slurm's own commands, but for sbatch. submitit submits, but its view of a job's state is often wrong."""

import getpass
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from uwfmil.cluster.environment import query_environment
from uwfmil.core.errors import InputError, WorkError

ENDED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
DEFAULT_ARRAY_SIZE = 1000  # where Slurm does not say
TIMEOUT_SECONDS = 120


class NoAnswer(WorkError):
    """A Slurm command failed. The state of the jobs is then unknown, which is not the same as lost."""


class QueueEntry(NamedTuple):
    """A line of squeue: one plain job, or one element of an array."""

    name: str
    id: str  # JOB or JOB_ELEMENT
    state: str
    reason: str

    @property
    def job_id(self) -> str:
        return job_id_of(self.id)

    @property
    def element(self) -> int:
        return int(self.id.partition("_")[2] or 0)

    @property
    def is_stuck(self) -> bool:
        """Whether it waits for a job that has failed. Where a site ignores kill-on-invalid-dep, it would for ever."""
        return self.state == "PENDING" and self.reason == "DependencyNeverSatisfied"

    @property
    def is_alive(self) -> bool:
        return self.state not in ENDED_STATES and not self.is_stuck


def job_id_of(element_id: str) -> str:
    """The id of the whole array that an element belongs to."""
    return element_id.partition("_")[0]


def require_slurm() -> None:
    for command in ("sbatch", "squeue", "srun"):
        if not shutil.which(command):
            raise InputError(
                f"--slurm needs Slurm, and {command} is not on PATH; use a login node, or leave --slurm out."
            )


def _run(*command: str) -> str:
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, env=query_environment(), timeout=TIMEOUT_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{command[0]} gave no answer ({error}); try again on a login node.") from None
    if process.returncode:
        reason = " ".join(process.stderr.split())
        raise NoAnswer(f"{command[0]} failed ({reason}); try again later.")
    return process.stdout


def _run_on(cluster: str, program: str, *arguments: str) -> str:
    if cluster:
        return _run(program, f"--clusters={cluster}", *arguments)
    return _run(program, *arguments)


def queue(names: Collection[str], cluster: str) -> list[QueueEntry]:
    """The jobs of these names. A name finds a job whose id was never recorded, and is not reused as an id is."""
    if not names:
        return []
    options = ["--all", "--array", "--noheader", "--states=all", f"--name={','.join(names)}", "--format=%j|%i|%T|%r"]
    text = _run_on(cluster, "squeue", *options)
    # The pattern skips the banners that a site's wrapper may print.
    lines = re.findall(r"(?m)^(\S+)\|(\d+(?:_\d+)?)\|(\w+)\|(.*)$", text)
    return [QueueEntry(*fields) for fields in lines]


def final_states(job_ids: Collection[str], cluster: str) -> dict[str, str]:
    """How each element of these jobs ended, by its id. Empty on a cluster that has no accounting."""
    if not job_ids:
        return {}
    options = ["--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(job_ids)}"]
    try:
        text = _run_on(cluster, "sacct", *options)
    except NoAnswer:
        return {}
    states: dict[str, str] = {}
    for line in text.splitlines():
        identifier, _, state = line.partition("|")
        element_id, _, job_step = identifier.partition(".")
        # A job step that was killed for its memory does not always show in its job's state.
        if not job_step or state.startswith("OUT_OF"):
            states[element_id] = state.partition(" ")[0]  # "CANCELLED by 1000"
    return states


def max_array_size(cluster: str = "") -> int:
    config = _run_on(cluster, "scontrol", "show", "config")
    limits = [int(value) for value in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    return max(1, min(limits, default=DEFAULT_ARRAY_SIZE))


def own_job_count(cluster: str) -> int:
    """This user's jobs in the queue, where each element of an array is one."""
    text = _run_on(cluster, "squeue", "--all", "--array", "--noheader", f"--user={getpass.getuser()}", "--format=%i")
    return len(re.findall(r"(?m)^\d+\S*\s*$", text))


def cancel(job_ids: Collection[str], cluster: str) -> None:
    if job_ids:
        _run_on(cluster, "scancel", *job_ids)


def set_dependency(job_id: str, dependency: str, cluster: str) -> None:
    _run_on(cluster, "scontrol", "update", f"JobId={job_id}", f"Dependency={dependency}")


def partitions() -> list[str]:
    return _run("sinfo", "--noheader", "--format=%P (%D nodes, GPUs: %G, limit: %l)").splitlines()
