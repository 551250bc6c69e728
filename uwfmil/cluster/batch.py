"""One sbatch call, through submitit: its script, and its submission."""

import os
import shlex
import sys
from dataclasses import dataclass
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from uwfmil.cluster.element import run_element
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.profile import Profile


class Refused(Exception):
    pass


@dataclass
class Sbatch:
    ledger: Ledger
    plan: Plan
    profile: Profile
    name: str
    elements: list[list[Task]]
    dependency: str

    def _parameters(self) -> dict[str, Any]:
        stage, needs = self.elements[0][0].stage, self.elements[0][0].needs
        asked = self.profile.resources(stage, needs)
        return {
            "job_name": self.name,
            "time": asked.minutes,
            "nodes": needs.nodes,
            "ntasks_per_node": needs.ranks,
            "cpus_per_task": asked.cpus,
            "dependency": self.dependency or None,
            "array_parallelism": asked.throttle or len(self.elements),
            "signal_delay_s": self.profile.warning_seconds,
            "stderr_to_stdout": True,
            "wckey": None,
            # Since Slurm 22.05, srun no longer inherits the job's CPU count.
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={asked.cpus}"],
            # Under a set-up line's `set -e`, the script would end before it could requeue.
            "setup": [*self.profile.setup, "set +e"] if self.profile.setup else None,
            "teardown": self._teardown(),
            "additional_parameters": self.profile.sbatch_options(stage, needs),
        }

    def _teardown(self) -> list[str]:
        # An array's last element shares its plain id with the whole array.
        job = '"${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"' if len(self.elements) > 1 else '"$SLURM_JOB_ID"'
        return [
            "code=$?",
            f"job={job}",
            f'if rm {shlex.quote(str(self.ledger.logs))}/"$job.requeue" 2>/dev/null; then scontrol requeue "$job"; fi',
            'exit "$code"',
        ]

    def _python(self) -> str:
        return shlex.join(self.profile.python or [sys.executable])

    def script(self) -> str:
        command = f"{self._python()} -u -m submitit.core._submit {shlex.quote(str(self.ledger.logs))}"
        count = len(self.elements) if len(self.elements) > 1 else None
        return _make_sbatch_string(command, self.ledger.logs, map_count=count, **self._parameters())

    def submit(self) -> Job:
        job = Job(self.name, "slurm", self.plan.code, [[task.key for task in tasks] for tasks in self.elements])
        self.ledger.add_job(job)
        executor = submitit.SlurmExecutor(self.ledger.logs, python=self._python())
        executor.update_parameters(**self._parameters())
        calls = [
            (str(self.ledger.folder), self.plan.key, keys, job.name, self.profile.max_requeues) for keys in job.elements
        ]
        # An enclosing job's variables would break this one. The site's own must stay.
        ours = ("SBATCH_JOB_NAME", "SBATCH_ARRAY_INX", "SBATCH_SIGNAL", "SBATCH_OUTPUT")
        kept = {k: v for k, v in os.environ.items() if k == "SLURM_CONF" or (k.startswith("SBATCH_") and k not in ours)}
        try:
            with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES",)):
                os.environ.update(kept)
                accepted = executor.map_array(run_element, *zip(*calls, strict=True))
        except (FailedJobError, FailedSubmissionError) as error:
            raise Refused(" ".join(str(error).replace("sbatch: error:", "").split())) from None
        job.id = accepted[0].job_id.partition("_")[0]
        self.ledger.add_job(job)
        return job
