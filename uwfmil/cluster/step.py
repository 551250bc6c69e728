"""A step: one piece of work. To add a stage, subclass `Step` and list it in workflows/stages.py."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.graph import Needs, Plan, StepSpec, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.core.files import Json
from uwfmil.core.stop import Stop

# With `Needs`, so that a step can import all that it uses from here.
__all__ = ["Context", "Needs", "Outcome", "Step", "step_of", "unfinished_tasks"]


class Context(NamedTuple):
    """What a running step is given besides its own inputs."""

    ledger: Ledger
    plan: Plan
    stop: Stop
    job: str  # the name of the submission that it runs in
    rank: int = 0
    # A last step calls this once its main results are written, so that the command can show them while it goes on.
    on_results: Callable[[], None] = lambda: None


class Outcome(NamedTuple):
    """What a finished step leaves. It runs again if one of these files is lost or changed."""

    cached: Sequence[Path] = ()  # files that are named by their content, and so are checked by size alone
    published: Sequence[Path] = ()  # files that another run could overwrite, checked by size and time
    result: Json = {}  # for later steps, which read it with `Ledger.result`


class Step(StepSpec):
    """A piece of work that can run. Its fields are its inputs, and `StepSpec` has the hooks that schedule it."""

    @abstractmethod
    def run(self, context: Context) -> Outcome: ...

    def is_still_valid(self, ledger: Ledger) -> bool:
        """Whether its finished work can be kept, judged by what its key cannot show. Asked before each launch."""
        return True


def step_of(task: Task) -> Step:
    assert isinstance(task.step, Step)
    return task.step


def unfinished_tasks(ledger: Ledger, plan: Plan, done: set[str]) -> list[Task]:
    """The tasks that must run for the plan's last one to be up to date. `done` has the keys of those that ran.

    It works back from the last task, so that a purged cache is not rebuilt for runs that have finished.
    """
    last = plan.tasks[-1]
    wanted_groups = {last.group}
    unfinished = []
    for task in reversed(plan.tasks):
        if task.group not in wanted_groups:
            continue
        is_finished = task.key in done and ledger.is_intact(task) and step_of(task).is_still_valid(ledger)
        if not is_finished:
            unfinished.append(task)
        # A task that runs after failures may have finished without some of its inputs.
        if not is_finished or task.runs_after_failure:
            wanted_groups.update(task.after)
    unfinished.reverse()
    if unfinished and unfinished[-1] is not last:
        unfinished.append(last)
    return unfinished
