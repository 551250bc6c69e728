"""One sbatch call, through submitit: its script, the copy of the source that it runs, and its submission."""

import os
import shlex
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from uwfmil.cluster.element import run_element
from uwfmil.cluster.environment import sbatch_variables
from uwfmil.cluster.executor import SiteExecutor, script_text
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.profile import Profile
from uwfmil.core.files import atomic_write
from uwfmil.core.version import PACKAGE, VERSION_FILE


@dataclass
class Sbatch:
    """A job array that is ready to submit. Its tasks are of one group, and so have the same needs."""

    ledger: Ledger
    plan: Plan
    profile: Profile
    name: str
    elements: list[list[Task]]  # for each element of the array, the tasks that it runs in turn
    dependency: str  # as sbatch's --dependency takes it
    cluster: str

    @property
    def first_task(self) -> Task:
        return self.elements[0][0]

    @property
    def is_array(self) -> bool:
        return len(self.elements) > 1

    def script(self) -> str:
        """The script that `submit` would send."""
        command = f"{self._python()} -u -m submitit.core._submit {shlex.quote(str(self.ledger.logs))}"
        array_length = len(self.elements) if self.is_array else None
        return script_text(command, self.ledger.logs, map_count=array_length, **self._submitit_parameters())

    def submit(self) -> Job:
        """The job is recorded first, so that it can be found by name if this command dies before it has the id."""
        keys_by_element = [[task.key for task in tasks] for tasks in self.elements]
        job = Job(self.name, "slurm", self.plan.code, keys_by_element, cluster=self.cluster)
        self.ledger.add_job(job)

        executor = SiteExecutor(self.ledger.logs, python=self._python())
        executor.update_parameters(**self._submitit_parameters())
        folder = str(self.ledger.folder)
        calls = [(folder, self.plan.key, keys, job.name, self.profile.max_requeues) for keys in keys_by_element]
        # The variables of an enclosing job would break this one. clean_env removes the site's too, which must stay.
        site_variables = sbatch_variables(self._sbatch_options()).passed_on
        if "SLURM_CONF" in os.environ:
            site_variables["SLURM_CONF"] = os.environ["SLURM_CONF"]
        with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES",)):
            os.environ.update(site_variables)
            accepted = executor.map_array(run_element, *zip(*calls, strict=True))

        job.id = accepted[0].job_id.partition("_")[0]
        self.ledger.add_job(job)
        return job

    def _python(self) -> str:
        return shlex.join(self.profile.python or [sys.executable])

    def _sbatch_options(self) -> dict[str, object]:
        options = self.profile.sbatch_options(self.first_task.stage, self.first_task.needs)
        if self.cluster:
            options["clusters"] = self.cluster
        return options

    def _submitit_parameters(self) -> dict[str, Any]:
        needs = self.first_task.needs
        resources = self.profile.resources(self.first_task.stage, needs)
        return {
            "job_name": self.name,
            "time": resources.minutes,
            "nodes": needs.nodes,
            "ntasks_per_node": needs.ranks,
            "cpus_per_task": resources.cpus,
            "dependency": self.dependency or None,
            "array_parallelism": resources.throttle or len(self.elements),
            "signal_delay_s": self.profile.warning_seconds,
            "stderr_to_stdout": True,
            "wckey": None,
            # Under SBATCH_EXPORT=NONE, srun would otherwise lose what the script has set.
            "srun_args": ["--kill-on-bad-exit=1", "--export=ALL"],
            "setup": self._lines_before_srun(resources.cpus),
            "teardown": self._lines_after_srun(),
            "additional_parameters": self._sbatch_options(),
        }

    def _lines_before_srun(self, cpus: int) -> list[str]:
        snapshot = shlex.quote(str(_snapshot_path(self.ledger, self.plan.code)))
        return [
            *self.profile.setup,
            "set +e",  # under a set-up line's `set -e`, the script would end before it could requeue
            # Since Slurm 22.05, srun does not inherit the CPU count. Past MaxMemPerCPU it is more than we asked for.
            f'export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-{cpus}}}"',
            f'export PYTHONSAFEPATH=1 PYTHONPATH={snapshot}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        ]

    def _lines_after_srun(self) -> list[str]:
        """They requeue the job if its task has left a file that asks for it. See element.py."""
        job_id = '"$SLURM_JOB_ID"'
        if self.is_array:  # an array's last element shares its plain id with the whole array
            job_id = '"${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"'
        logs = shlex.quote(str(self.ledger.logs))
        return [
            "code=$?",
            f"job={job_id}",
            f'if rm {logs}/"$job.requeue" 2>/dev/null; then scontrol requeue "$job"; fi',
            'exit "$code"',
        ]


def _snapshot_path(ledger: Ledger, code: str) -> Path:
    return ledger.folder / "code" / f"{code}.zip"


def take_snapshot(ledger: Ledger, code: str) -> None:
    """Copies the source for queued jobs to run, so that an edit or an upgrade does not reach them.

    The copy is one zip file, since quotas count files.
    """
    path = _snapshot_path(ledger, code)
    if zipfile.is_zipfile(path):
        return
    with (
        atomic_write(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for file in sorted(PACKAGE.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(PACKAGE.parent))
        archive.writestr(f"{PACKAGE.name}/{VERSION_FILE}", code)
