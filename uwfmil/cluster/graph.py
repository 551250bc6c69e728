"""A plan: tasks, what each waits for, and a frozen copy of all that they need to know."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from uwfmil.core.files import Json
from uwfmil.core.keys import key_of
from uwfmil.core.version import code_version


class Stage(NamedTuple):
    local: Literal["thread", "process", "main", "ranks"]  # where a local run puts it
    gpu: bool = False
    tolerant: bool = False  # runs even when some of what it waits for has failed
    ranks: int = 1  # on each node
    nodes: int = 1


class Task(NamedTuple):
    id: str
    stage: str
    key: str  # changes whenever the task must run again; known without reading the data
    group: str  # tasks of one group wait for the same things, so they can share an array
    after: tuple[str, ...] = ()  # groups
    arguments: Json = {}
    gate: str = ""  # the state folder of another plan, which must end first


@dataclass(frozen=True)
class Plan:
    module: str  # its `run_task` does the work, and is imported only by whoever runs a task
    stages: dict[str, Stage]
    tasks: list[Task]  # each after all that it waits for
    shared: Json
    code: str = field(default_factory=code_version)

    def to_json(self) -> Json:
        return {name: getattr(self, name) for name in ("module", "stages", "tasks", "shared", "code")}

    @classmethod
    def from_json(cls, content: Json) -> "Plan":
        stages = {name: Stage(*values) for name, values in content["stages"].items()}
        tasks = [Task(*values) for values in content["tasks"]]
        return cls(content["module"], stages, tasks, content["shared"], content["code"])

    @cached_property
    def key(self) -> str:
        return key_of(self.to_json())

    @cached_property
    def by_key(self) -> dict[str, Task]:
        return {task.key: task for task in self.tasks}

    @cached_property
    def groups(self) -> dict[str, list[Task]]:
        return by_group(self.tasks)


def by_group(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        groups.setdefault(task.group, []).append(task)
    return groups
