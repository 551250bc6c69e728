"""submitit's executor, made fit for sites whose sbatch is wrapped or slow. No other file uses its private names."""

import re
import time
from pathlib import Path
from typing import Any
from unittest import mock

import submitit
from submitit.slurm.slurm import _make_sbatch_string

from uwfmil.cluster import scheduler

QUEUE_SEARCHES = 4  # for a job that sbatch may or may not have queued
SEARCH_PAUSE_SECONDS = 3

_EXIT_MARK = "sbatch ended with "
_STANDARD_REPLY = r"Submitted batch job (\d+)"
_BARE_REPLY = r"(?m)^(\d+)(?:;\S+)?\s*$"  # from a wrapper that adds --parsable
_LOST_CONTACT = r"(?i)timed? ?out|socket|unable to contact"


class SbatchRefused(Exception):
    """sbatch did not queue a job. The message is sbatch's own."""


def script_text(command: str, folder: Path, **parameters: Any) -> str:
    return _make_sbatch_string(command, folder, **parameters)


class SiteExecutor(submitit.SlurmExecutor):
    """An executor that judges sbatch's reply itself.

    submitit gives up when sbatch fails. But sbatch can time out after the job was queued, and that job would then
    wait for a pickle that submitit never wrote.
    """

    @classmethod
    def name(cls) -> str:
        return "slurm"

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
        # For an array, submitit makes a second executor, by its own class's name.
        with mock.patch("submitit.slurm.slurm.SlurmExecutor", SiteExecutor):
            return super()._internal_process_submissions(delayed_submissions)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        """It always succeeds, and prints sbatch's exit status after sbatch's own output."""
        return ["sh", "-c", f'sbatch "$0" 2>&1; printf "\\n{_EXIT_MARK}%s" "$?"', str(submission_file_path)]

    def _get_job_id_from_submission_command(self, string: str) -> str:  # type: ignore[override]
        reply, _, exit_status = string.rpartition(_EXIT_MARK)
        succeeded = exit_status.strip() == "0"
        job_ids = re.findall(_STANDARD_REPLY, reply)
        if succeeded and not job_ids:
            job_ids = re.findall(_BARE_REPLY, reply)
        if job_ids:
            return str(job_ids[-1])
        if succeeded or re.search(_LOST_CONTACT, reply):
            job_id = self._search_queue()
            if job_id:
                return job_id
        raise SbatchRefused(" ".join(reply.replace("sbatch: error:", "").split()))

    def _search_queue(self) -> str:
        """The id of the newest living job that has this executor's job name, if one turns up."""
        name = self.parameters["job_name"]
        cluster = self.parameters["additional_parameters"].get("clusters", "")
        for _ in range(QUEUE_SEARCHES):
            time.sleep(SEARCH_PAUSE_SECONDS)
            job_ids = [entry.job_id for entry in scheduler.queue([name], cluster) if entry.is_alive]
            if job_ids:
                return max(job_ids, key=int)
        return ""
