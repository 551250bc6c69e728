"""The commands that follow work once it has started. None of them imports torch or reads the data."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from uwfmil.cli.options import Folder
from uwfmil.cli.printing import text_table
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted, hours_text, say

if TYPE_CHECKING:
    from uwfmil.cluster.graph import Task
    from uwfmil.cluster.status import Status, TaskStatus

MAX_FAILURES = 15  # that `status` shows
MAX_LOGS = 5  # that `logs` prints
LOG_LINES = 40
CLEAR_SCREEN = "\033[H\033[J"


def status(
    folder: Folder = Path("runs/sweep"),
    as_json: Annotated[bool, Option("--json", help="Print every task as JSON.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep showing it until it ends.")] = False,
) -> int:
    """Show a run's tasks, and why any failed.

    uwfmil status runs/sweep --watch
    """
    from uwfmil.cluster.meter import gpu_hours
    from uwfmil.cluster.status import poll, read_status
    from uwfmil.workflows.outputs import find_ledger

    ledger = find_ledger(folder)
    reports = poll(ledger) if watch else [read_status(ledger)]
    for report in reports:
        hours = gpu_hours(ledger)
        epoch = _last_epoch(folder)
        if as_json:
            text = _status_json(report, hours, epoch)
        else:
            text = _status_text(report, hours, epoch, folder)
            if watch and sys.stdout.isatty():
                text = CLEAR_SCREEN + text
        print(text, flush=True)
    return int(watch and bool(report.failures))


def _last_epoch(folder: Path) -> Json:
    """A pretrain run's latest metrics. Empty for any other run."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return json.loads(lines[-1]) if lines else {}


def _status_json(report: "Status", hours: dict[str, float], epoch: Json) -> str:
    content = report.to_json()
    if hours:
        content["gpu_hours"] = hours
    if epoch:
        content["pretrain"] = epoch
    return json.dumps(content)


def _status_text(report: "Status", hours: dict[str, float], epoch: Json, folder: Path) -> str:
    paragraphs = [_stage_table(report)]
    if hours:
        by_stage = ", ".join(f"{stage} {hours_text(spent)}" for stage, spent in hours.items())
        paragraphs.append(f"GPU hours spent: {hours_text(sum(hours.values()))} ({by_stage})")
    if epoch:
        paragraphs.append(_epoch_text(folder, epoch))
    reasons = {each.message for each in report.tasks if each.state in ("pending", "unknown")}
    reasons -= {"", "None"}  # squeue says None where it has no reason
    if reasons:
        paragraphs.append(f"Waiting: {', '.join(sorted(reasons))}")
    if report.failures:
        paragraphs += _failure_paragraphs(report.failures)
    return "\n\n".join(paragraphs)


def _stage_table(report: "Status") -> str:
    totals = report.counts()
    states = [state for state, count in totals.items() if count or state != "unknown"]
    rows = []
    for stage in report.stages():
        counts = report.counts(stage)
        rows.append([stage, *(counts[state] for state in states)])
    return text_table(["Stage", *map(str.capitalize, states)], rows)


def _epoch_text(folder: Path, epoch: Json) -> str:
    from uwfmil.encoders.sources.pretrained import BEST_FILE, ENCODER_FILE
    from uwfmil.pretrain.verdicts import describe_epoch
    from uwfmil.workflows.pretrain.step import planned_run

    run = planned_run(folder)
    if run is None:
        return f"Epoch {epoch['epoch']}: {describe_epoch(epoch)}"
    text = f"Epoch {epoch['epoch']} of at most {run.settings.epochs}: {describe_epoch(epoch)}"
    best = folder / BEST_FILE
    if best.exists() and not (folder / ENCODER_FILE).exists():
        text += f"\nSweep the best so far with --encoder {shlex.quote(str(best))}"
    return text


def _failure_paragraphs(failures: list["TaskStatus"]) -> list[str]:
    """Tasks that failed in the same way share a paragraph, and those that were only blocked are counted."""
    from uwfmil.cluster.status import BLOCKED

    causes = [each for each in failures if each.cause != BLOCKED]
    groups = list(grouped(((each.cause, each.message, each.log), each) for each in causes).values())
    paragraphs = [_failure_text(group) for group in groups[:MAX_FAILURES]]
    not_shown = sum(len(group) for group in groups[MAX_FAILURES:])
    if not_shown:
        paragraphs.append(f"{not_shown:,} more failed; --json lists them all.")
    blocked = len(failures) - len(causes)
    if blocked:
        paragraphs.append(f"{counted(blocked, 'task')} could not start because of these.")
    paragraphs.append("The same command, run again, retries what failed.")
    return paragraphs


def _failure_text(group: list["TaskStatus"]) -> str:
    first = group[0]
    text = first.task.id
    if len(group) > 1:
        text += f" and {len(group) - 1:,} more"
    text += f": {first.cause}"
    if first.job:
        text += f" (job {first.job})"
    if first.message:
        text += f"\n  {first.message}"
    if first.log:
        text += f"\n  log: {first.log}"
    return text


def logs(
    folder: Folder = Path("runs/sweep"),
    part: Annotated[str | None, Argument(metavar="TASK", help="Part of a task's name.")] = None,
) -> None:
    """Print the end of the failed tasks' logs, or of those named.

    uwfmil logs runs/sweep fold2
    """
    from uwfmil.cluster.status import latest_logs, log_tail, read_status
    from uwfmil.workflows.outputs import find_ledger

    ledger = find_ledger(folder)
    report = read_status(ledger)
    paths = latest_logs(ledger, report.plan)
    paths |= {each.task.key: Path(each.log) for each in report.failures if each.log}
    tasks = [task for task in _tasks_to_show(report, part) if task.key in paths and paths[task.key].exists()]

    for task in tasks[:MAX_LOGS]:
        path = paths[task.key]
        lines = log_tail(path).splitlines()[-LOG_LINES:]
        print(f"==> {task.id}: {path}", *lines, "", sep="\n")
    if not tasks:
        say("There are no logs yet.")
    elif len(tasks) > MAX_LOGS:
        say(f"{len(tasks) - MAX_LOGS:,} more; name a task to see its log.")


def _tasks_to_show(report: "Status", part: str | None) -> list["Task"]:
    """Those with `part` in their name. Without it: the failed ones, or else the running, or else all, newest first."""
    if part:
        named = [task for task in report.plan.tasks if part in task.id]
        if not named:
            raise InputError(f"No task has {part} in its name; `uwfmil status --json` lists them.")
        return named
    failed = [each.task for each in report.failures if each.log]
    running = [each.task for each in report.tasks if each.state == "running"]
    return failed or running or report.plan.tasks[::-1]


def cancel(folder: Folder = Path("runs/sweep")) -> None:
    """Cancel a run's Slurm jobs.

    uwfmil cancel runs/sweep
    """
    from uwfmil.cluster.claim import holder
    from uwfmil.cluster.submit import cancel_jobs
    from uwfmil.workflows.outputs import find_ledger

    ledger = find_ledger(folder)
    count = cancel_jobs(ledger)
    if count:
        say(f"Cancelled {counted(count, 'job')}. Finished work is kept.")
    else:
        say("None of its Slurm jobs is queued.")
    if holder(ledger.folder):
        say("A uwfmil command is still working in this folder; stop it with Ctrl-C where it runs.")
