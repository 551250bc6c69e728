"""Runs the trial on several ranks or in a job, and waits for it."""

import secrets
import shutil
from pathlib import Path

from uwfmil.cluster.graph import Plan
from uwfmil.cluster.local import Pool
from uwfmil.core.errors import WorkError
from uwfmil.core.messages import Finding
from uwfmil.workflows.hardware import Hardware
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.trial.step import TrialStep
from uwfmil.workflows.trial.watch import describe_hang, read_positions

OUT = Path("runs/doctor")
SECONDS = 100  # that ranks get, so that the whole command ends within two minutes


def run_trial(hardware: Hardware, launch: Launch) -> list[Finding]:
    device = hardware.choose_device(launch)
    ranks = hardware.ranks if hardware.is_given else None
    step = TrialStep(id=secrets.token_hex(12), device=device, ranks=ranks, nodes=hardware.nodes, seconds=SECONDS)
    ledger = ledger_for(OUT, TrialStep)
    scratch = step.scratch(ledger)
    start(OUT, ledger, Plan.of([step]), launch, Pool(), before=lambda to_do: None)
    try:
        raise_if_failed(OUT)
    except WorkError as error:
        hang = describe_hang(read_positions(scratch, step.all_ranks), step.all_ranks, step.seconds)
        return [*step.findings_so_far(ledger), Finding(False, "Trial", hang or str(error))]
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return [Finding(*fields) for fields in ledger.result(step.key())["findings"]]
