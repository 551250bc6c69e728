"""status, logs and cancel. None of them imports torch or reads the data."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from uwfmil.cli.printing import table
from uwfmil.cluster.claim import holder
from uwfmil.cluster.status import BLOCKED, STATES, Status, latest_logs, log_tail, read_status
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted, say
from uwfmil.study.launch import find_ledger, poll

MOST_FAILURES, MOST_LOGS, LOG_LINES = 15, 5, 40


def status(options: Namespace) -> int:
    ledger = find_ledger(options.folder)
    for found in poll(ledger) if options.watch else [read_status(ledger)]:
        epoch = _last_epoch(options.folder)
        if options.json:
            print(json.dumps(found.to_json() | ({"pretrain": epoch} if epoch else {})), flush=True)
        else:
            clear = "\033[H\033[J" if options.watch and sys.stdout.isatty() else ""
            print(clear + _describe(found, epoch), flush=True)
    return int(options.watch and bool(found.failures))


def _last_epoch(folder: Path) -> dict[str, float] | None:
    path = folder / "metrics.jsonl"
    return json.loads(path.read_text().splitlines()[-1]) if path.exists() else None


def _describe(found: Status, epoch: dict[str, float] | None) -> str:
    states = STATES if found.counts()["unknown"] else STATES[:-1]
    rows = [[stage, *(found.counts(stage)[state] for state in states)] for stage in found.stages()]
    lines = [table(["Stage", *map(str.capitalize, states)], rows)]
    if epoch:
        planned = found.plan.shared["settings"]["epochs"]
        lines.append(
            f"\nEpoch {epoch['epoch']} of at most {planned}: training loss {epoch['train_loss']:.5f}, "
            f"validation loss {epoch['val_loss']:.5f}"
        )
    if reasons := {s.message for s in found.tasks if s.state in ("pending", "unknown")} - {"", "None"}:
        lines.append(f"\nWaiting: {', '.join(sorted(reasons))}")
    causes = [standing for standing in found.failures if standing.cause != BLOCKED]
    for standing in causes[:MOST_FAILURES]:
        lines.append(f"\n{standing.task.id}: {standing.cause}" + (f" (job {standing.job})" if standing.job else ""))
        lines += [f"  {text}" for text in (standing.message, standing.log and f"log: {standing.log}") if text]
    if len(causes) > MOST_FAILURES:
        lines.append(f"\n{len(causes) - MOST_FAILURES:,} more failed; --json lists them all.")
    if blocked := len(found.failures) - len(causes):
        lines.append(f"\n{counted(blocked, 'task')} could not start because of these.")
    if found.failures:
        lines.append("\nThe same command, run again, retries what failed.")
    return "\n".join(lines)


def logs(options: Namespace) -> None:
    ledger = find_ledger(options.folder)
    found = read_status(ledger)
    if options.task:
        tasks = [task for task in found.plan.tasks if options.task in task.id]
        if not tasks:
            raise InputError(f"No task has {options.task} in its name; `uwfmil status --json` lists them.")
    else:
        tasks = (
            [s.task for s in found.failures if s.log]
            or [s.task for s in found.tasks if s.state == "running"]
            or found.plan.tasks[::-1]
        )
    named = {standing.task.key: Path(standing.log) for standing in found.failures if standing.log}
    paths = latest_logs(ledger, found.plan) | named
    shown = [(task, path) for task in tasks if (path := paths.get(task.key)) and path.exists()]
    for task, path in shown[:MOST_LOGS]:
        print(f"==> {task.id}: {path}", *log_tail(path).splitlines()[-LOG_LINES:], "", sep="\n")
    if not shown or len(shown) > MOST_LOGS:
        say(f"{len(shown) - MOST_LOGS:,} more; name a task to see its log." if shown else "There are no logs yet.")


def cancel(options: Namespace) -> None:
    from uwfmil.cluster.submit import cancel as cancel_jobs

    ledger = find_ledger(options.folder)
    count = cancel_jobs(ledger)
    say(
        f"Cancelled {counted(count, 'job')}. Finished work is kept." if count else "No Slurm job of this run is queued."
    )
    if holder(ledger.folder):
        say("A uwfmil command is still working in this folder; stop it with Ctrl-C where it runs.")
