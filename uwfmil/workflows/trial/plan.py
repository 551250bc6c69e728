"""Runs the trial in a job, and waits for it."""

import secrets
from pathlib import Path

from uwfmil.cluster.graph import Plan
from uwfmil.cluster.local import Pool
from uwfmil.core.messages import Finding
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.trial.step import TrialStep

OUT = Path("runs/doctor")


def trial_in_a_job(profile: Path | None) -> list[Finding]:
    launch = Launch(slurm=True, wait=True, profile=profile)
    ledger = ledger_for(OUT, TrialStep)
    step = TrialStep(id=secrets.token_hex(12), device=launch.checked_device())
    start(OUT, ledger, Plan.of([step]), launch, Pool(), before=lambda to_do: None)
    raise_if_failed(OUT)
    return [Finding(*fields) for fields in ledger.result(step.key())["findings"]]
