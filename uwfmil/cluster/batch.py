"""One sbatch call, through submitit: its script, and its submission."""

import os
import shlex
import sys
from dataclasses import dataclass
from typing import Any

import submitit

from uwfmil.cluster.element import run_element
from uwfmil.cluster.environment import sbatch_variables
from uwfmil.cluster.executor import SiteExecutor, script_text
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.profile import Profile
from uwfmil.cluster.snapshot import snapshot_path


@dataclass
class Sbatch:
    ledger: Ledger
    plan: Plan
    profile: Profile
    name: str
    elements: list[list[Task]]
    dependency: str
    cluster: str

    def options(self) -> dict[str, object]:
        first = self.elements[0][0]
        return self.profile.sbatch_options(first.stage, first.needs) | (
            {"clusters": self.cluster} if self.cluster else {}
        )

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
            # Under SBATCH_EXPORT=NONE, srun would otherwise lose what the script has set.
            "srun_args": ["--kill-on-bad-exit=1", "--export=ALL"],
            "setup": self._setup(asked.cpus),
            "teardown": self._teardown(),
            "additional_parameters": self.options(),
        }

    def _setup(self, cpus: int) -> list[str]:
        code = shlex.quote(str(snapshot_path(self.ledger.folder, self.plan.code)))
        return [
            *self.profile.setup,
            "set +e",  # under a set-up line's `set -e`, the script would end before it could requeue
            # Since Slurm 22.05, srun does not inherit the CPU count. Past MaxMemPerCPU it is more than we asked for.
            f'export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-{cpus}}}"',
            f'export PYTHONSAFEPATH=1 PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        ]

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
        return script_text(command, self.ledger.logs, map_count=count, **self._parameters())

    def submit(self) -> Job:
        elements = [[task.key for task in tasks] for tasks in self.elements]
        job = Job(self.name, "slurm", self.plan.code, elements, cluster=self.cluster)
        self.ledger.add_job(job)
        executor = SiteExecutor(self.ledger.logs, python=self._python())

        executor.update_parameters(**self._parameters())
        calls = [
            (str(self.ledger.folder), self.plan.key, keys, job.name, self.profile.max_requeues) for keys in elements
        ]
        # An enclosing job's variables would break this one. The site's own must stay.
        kept = sbatch_variables(self.options())[0] | {k: v for k, v in os.environ.items() if k == "SLURM_CONF"}
        with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES",)):
            os.environ.update(kept)
            accepted = executor.map_array(run_element, *zip(*calls, strict=True))
        job.id = accepted[0].job_id.partition("_")[0]
        self.ledger.add_job(job)
        return job
