"""submitit's executor, for sites whose sbatch is wrapped or slow. Its private names are used here alone."""

import re
import time
from pathlib import Path
from typing import Any
from unittest import mock

import submitit
from submitit.slurm.slurm import _make_sbatch_string

from uwfmil.cluster import scheduler

LOOKS, SECONDS_BETWEEN = 4, 3
_ID = (r"Submitted batch job (\d+)", r"(?m)^(\d+)(?:;\S+)?\s*$")
_STATUS = "sbatch ended with "


class Refused(Exception):
    pass


def script_text(command: str, folder: Path, **parameters: Any) -> str:
    return _make_sbatch_string(command, folder, **parameters)


class SiteExecutor(submitit.SlurmExecutor):
    """A failure of sbatch must not end the submission: the job may be queued, and would then wait for its pickle."""

    @classmethod
    def name(cls) -> str:
        return "slurm"

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
        # For an array, submitit makes a second executor, by its own class's name.
        with mock.patch("submitit.slurm.slurm.SlurmExecutor", SiteExecutor):
            return super()._internal_process_submissions(delayed_submissions)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["sh", "-c", f'sbatch "$0" 2>&1; printf "\\n{_STATUS}%s" "$?"', str(submission_file_path)]

    def _get_job_id_from_submission_command(self, string: str) -> str:  # type: ignore[override]
        said, _, status = string.rpartition(_STATUS)
        for pattern in _ID if status.strip() == "0" else _ID[:1]:
            if found := re.findall(pattern, said):
                return str(found[-1])
        is_in_doubt = status.strip() == "0" or re.search(r"(?i)timed? ?out|socket|unable to contact", said)
        if is_in_doubt and (job_id := self._look_in_queue()):
            return job_id
        raise Refused(" ".join(said.replace("sbatch: error:", "").split()))

    def _look_in_queue(self) -> str:
        name, cluster = self.parameters["job_name"], self.parameters["additional_parameters"].get("clusters", "")
        for _ in range(LOOKS):
            time.sleep(SECONDS_BETWEEN)
            if alive := [job.array for job in scheduler.queue([name], cluster) if job.alive]:
                return max(alive, key=int)
        return ""
