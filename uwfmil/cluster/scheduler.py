"""Slurm's own commands. submitit submits, but its view of a job's state is not to be trusted."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from uwfmil.core.errors import InputError, WorkError

ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
ENDED |= {"PREEMPTED", "TIMEOUT"}


class NoAnswer(WorkError):
    """The state of the jobs is unknown, which is not the same as lost."""


class Queued(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def alive(self) -> bool:
        return self.state not in ENDED


def require_slurm() -> None:
    for command in ("sbatch", "squeue", "srun"):
        if not shutil.which(command):
            raise InputError(
                f"--slurm needs Slurm, and {command} is not on PATH; use a login node, or leave --slurm out."
            )


def _run(*command: str) -> str:
    # A user's SQUEUE_PARTITION and its like would hide our jobs from us.
    environment = {name: v for name, v in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{command[0]} gave no answer ({error}); try again on a login node.") from None
    if done.returncode:
        raise NoAnswer(f"{command[0]} failed ({' '.join(done.stderr.split())}); try again later.")
    return done.stdout


def queue(names: Collection[str]) -> dict[tuple[str, int], Queued]:
    """By job name and array index. A name finds a job whose id was never recorded, and outlives a reused id."""
    if not names:
        return {}
    text = _run(
        "squeue", "--all", "--array", "--noheader", "--states=all", f"--name={','.join(names)}", "--format=%j|%i|%T|%r"
    )
    found = {}
    for line in text.splitlines():
        name, job_id, state, reason = line.split("|", 3)
        if match := re.fullmatch(r"\d+(?:_(\d+))?", job_id):
            found[name, int(match[1] or 0)] = Queued(job_id, state, reason)
    return found


def final_states(job_ids: Collection[str]) -> dict[str, str]:
    """From accounting, on the clusters that have it. A step's memory kill is not always its job's state."""
    if not job_ids:
        return {}
    try:
        text = _run("sacct", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(job_ids)}")
    except NoAnswer:
        return {}
    states: dict[str, str] = {}
    for line in text.splitlines():
        step, _, state = line.partition("|")
        if "." not in step or state.startswith("OUT_OF"):
            states[step.partition(".")[0]] = state.partition(" ")[0]
    return states


def max_array_size() -> int:
    config = _run("scontrol", "show", "config")
    limits = [int(value) for value in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    return max(1, min(limits, default=1000))


def own_job_count() -> int:
    return len(
        _run("squeue", "--all", "--array", "--noheader", f"--user={getpass.getuser()}", "--format=%i").splitlines()
    )


def partitions() -> list[str]:
    return _run("sinfo", "--noheader", "--format=%P (%D nodes, GPUs: %G, limit: %l)").splitlines()


def cancel(job_ids: Collection[str]) -> None:
    if job_ids:
        _run("scancel", *job_ids)


def set_dependency(job_id: str, dependency: str) -> None:
    _run("scontrol", "update", f"JobId={job_id}", f"Dependency={dependency}")
