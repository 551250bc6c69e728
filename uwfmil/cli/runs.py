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
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted, hours_text, say

if TYPE_CHECKING:
    from uwfmil.cluster.status import Status

MOST_FAILURES, MOST_LOGS, LOG_LINES = 15, 5, 40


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

    ledger, metrics = find_ledger(folder), folder / "metrics.jsonl"
    for found in poll(ledger) if watch else [read_status(ledger)]:
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        epoch, hours = json.loads(lines[-1]) if lines else None, gpu_hours(ledger)
        if as_json:
            extras = {"gpu_hours": hours, "pretrain": epoch}
            print(json.dumps(found.to_json() | {name: extra for name, extra in extras.items() if extra}), flush=True)
        else:
            clear = "\033[H\033[J" if watch and sys.stdout.isatty() else ""
            print(
                clear + _describe(found, _hours_line(hours) + (_epoch_line(folder, epoch) if epoch else "")), flush=True
            )
    return int(watch and bool(found.failures))


def _hours_line(hours: dict[str, float]) -> str:
    each = ", ".join(f"{stage} {hours_text(spent)}" for stage, spent in hours.items())
    return f"\n\nGPU hours spent: {hours_text(sum(hours.values()))} ({each})" if hours else ""


def _epoch_line(folder: Path, epoch: dict[str, float]) -> str:
    from uwfmil.encoders.sources.pretrained import BEST_FILE, ENCODER_FILE
    from uwfmil.pretrain.verdicts import describe_epoch
    from uwfmil.workflows.pretrain.step import planned_run

    most = f" of at most {run.settings.epochs}" if (run := planned_run(folder)) else ""
    running = run and not (folder / ENCODER_FILE).exists() and (folder / BEST_FILE).exists()
    best = f"\nSweep the best so far with --encoder {shlex.quote(str(folder / BEST_FILE))}" if running else ""
    return f"\n\nEpoch {epoch['epoch']}{most}: {describe_epoch(epoch)}{best}"


def _describe(found: "Status", figures: str) -> str:
    from uwfmil.cluster.status import BLOCKED

    states = [state for state, count in found.counts().items() if count or state != "unknown"]
    rows = [[stage, *(found.counts(stage)[state] for state in states)] for stage in found.stages()]
    lines = [text_table(["Stage", *map(str.capitalize, states)], rows) + figures]
    if reasons := {s.message for s in found.tasks if s.state in ("pending", "unknown")} - {"", "None"}:
        lines.append(f"\nWaiting: {', '.join(sorted(reasons))}")
    causes = [standing for standing in found.failures if standing.cause != BLOCKED]
    alike = list(grouped(((standing.cause, standing.message, standing.log), standing) for standing in causes).values())
    for first, *others in alike[:MOST_FAILURES]:
        names = first.task.id + (f" and {len(others):,} more" if others else "")
        lines.append(f"\n{names}: {first.cause}" + (f" (job {first.job})" if first.job else ""))
        lines += [f"  {text}" for text in (first.message, first.log and f"log: {first.log}") if text]
    if unshown := sum(map(len, alike[MOST_FAILURES:])):
        lines.append(f"\n{unshown:,} more failed; --json lists them all.")
    if blocked := len(found.failures) - len(causes):
        lines.append(f"\n{counted(blocked, 'task')} could not start because of these.")
    if found.failures:
        lines.append("\nThe same command, run again, retries what failed.")
    return "\n".join(lines)


def logs(
    folder: Folder = Path("runs/sweep"),
    part: Annotated[str | None, Argument(metavar="TASK", help="Part of a task's name.")] = None,
) -> None:
    """Print the end of the failed tasks' logs, or of those named.

    uwfmil logs runs/sweep fold2
    """
    from uwfmil.cluster.status import latest_logs, log_tail, read_status
    from uwfmil.workflows.outputs import find_ledger

    found = read_status(ledger := find_ledger(folder))
    failed, running = [s.task for s in found.failures if s.log], [s.task for s in found.tasks if s.state == "running"]
    tasks = (
        [task for task in found.plan.tasks if part in task.id] if part else failed or running or found.plan.tasks[::-1]
    )
    if not tasks:
        raise InputError(f"No task has {part} in its name; `uwfmil status --json` lists them.")
    paths = latest_logs(ledger, found.plan) | {s.task.key: Path(s.log) for s in found.failures if s.log}
    shown = [(task, path) for task in tasks if (path := paths.get(task.key)) and path.exists()]
    for task, path in shown[:MOST_LOGS]:
        print(f"==> {task.id}: {path}", *log_tail(path).splitlines()[-LOG_LINES:], "", sep="\n")
    if not shown or len(shown) > MOST_LOGS:
        say(f"{len(shown) - MOST_LOGS:,} more; name a task to see its log." if shown else "There are no logs yet.")


def cancel(folder: Folder = Path("runs/sweep")) -> None:
    """Cancel a run's Slurm jobs.

    uwfmil cancel runs/sweep
    """
    from uwfmil.cluster.claim import holder
    from uwfmil.cluster.submit import cancel_jobs
    from uwfmil.workflows.outputs import find_ledger

    count = cancel_jobs(ledger := find_ledger(folder))
    say(f"Cancelled {counted(count, 'job')}. Finished work is kept." if count else "None of its Slurm jobs is queued.")
    if holder(ledger.folder):
        say("A uwfmil command is still working in this folder; stop it with Ctrl-C where it runs.")
