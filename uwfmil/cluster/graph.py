"""A plan: a graph of tasks as plain data, which can be stored, scheduled and followed without running any."""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from uwfmil.core.config import Settings
from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.core.version import code_version

# The list of every step class. It is looked up by name on first use, because this package knows no stage itself.
STEP_REGISTRY = "uwfmil.workflows.stages:STEPS"


class Needs(NamedTuple):
    """The resources that a task asks for. A cluster profile can override minutes, cpus and memory_gb."""

    # In a local run: a thread of the command, a pool worker, the command itself once the pool has ended,
    # or a process for each rank.
    runs_in: Literal["thread", "process", "main", "ranks"] = "thread"
    minutes: int = 60
    cpus: int = 2  # for each rank
    memory_gb: float = 8  # for each rank
    gpu: bool = False  # one for each rank
    ranks: int = 1  # on each node
    nodes: int = 1

    @property
    def gpus(self) -> int:
        return self.ranks * self.nodes if self.gpu else 0


class StepSpec(Settings, ABC):
    """What a planner knows about a piece of work. Its fields are the work's inputs. `Step` adds the work itself."""

    stage: ClassVar[str]  # stored plans know the class by this name alone
    default_needs: ClassVar[Needs] = Needs()
    runs_after_failure: ClassVar[bool] = False  # whether it runs even if something that it waits for has failed

    after: tuple[str, ...] = ()  # the groups that it waits for

    def group(self) -> str:
        """The steps of a group wait for the same things and have the same needs, so they can share a job array."""
        return self.stage

    def name(self) -> str:
        """What `status` and `logs` call it."""
        return self.group()

    def needs(self) -> Needs:
        return self.default_needs

    def awaited_folder(self) -> str:
        """The state folder of another plan that must end first, if there is one."""
        return ""

    @abstractmethod
    def key(self) -> str:
        """A hash that changes whenever the step must run again, and is known without reading the data."""


Spec = TypeVar("Spec", bound=StepSpec)


@cache
def _step_classes() -> dict[str, type[StepSpec]]:
    return {step_class.stage: step_class for step_class in pkgutil.resolve_name(STEP_REGISTRY)}


@dataclass(frozen=True)
class Task:
    """A step as plain data: the answers to each question of `StepSpec`, and the step's inputs as JSON."""

    id: str
    stage: str
    key: str
    group: str
    after: Sequence[str] = ()
    awaited_folder: str = ""
    runs_after_failure: bool = False
    needs: Needs = field(default_factory=Needs)
    inputs: Json = field(default_factory=dict)

    @classmethod
    def of(cls, step: StepSpec) -> "Task":
        task = cls(
            id=step.name(),
            stage=step.stage,
            key=step.key(),
            group=step.group(),
            after=step.after,
            awaited_folder=step.awaited_folder(),
            runs_after_failure=step.runs_after_failure,
            needs=step.needs(),
            inputs=step.model_dump(mode="json"),
        )
        vars(task)["step"] = step  # fills the cached property, so that the step is not built again
        return task

    @cached_property
    def step(self) -> StepSpec:
        return _step_classes()[self.stage](**self.inputs)


@dataclass(frozen=True)
class Plan:
    """All the tasks of one command, each after those that it waits for. The last one gives the command's result."""

    tasks: list[Task]
    code: str = field(default_factory=code_version)  # the version of uwfmil that planned it

    @classmethod
    def of(cls, steps: Iterable[StepSpec]) -> "Plan":
        return cls([Task.of(step) for step in steps])

    def steps(self, step_class: type[Spec]) -> list[tuple[Task, Spec]]:
        """The tasks of one stage, each with its step."""
        tasks = [task for task in self.tasks if task.stage == step_class.stage]
        return [(task, task.step) for task in tasks if isinstance(task.step, step_class)]

    def ends_with(self, step_class: type[StepSpec]) -> bool:
        return self.tasks[-1].stage == step_class.stage

    @cached_property
    def by_key(self) -> dict[str, Task]:
        return {task.key: task for task in self.tasks}

    @cached_property
    def groups(self) -> dict[str, list[Task]]:
        return by_group(self.tasks)

    @cached_property
    def key(self) -> str:
        """The name of the plan's file. It is a hash of the text, since `key_of` alone ignores a table's order."""
        return key_of(json.dumps(self.stored))

    @cached_property
    def stored(self) -> Json:
        """The plan as JSON. Thousands of tasks differ in a seed alone, so all that they share is written once.

        values     each distinct value of any task's input
        templates  each distinct set of a task's other fields, with the names of its inputs
        tasks      [id, key, index of its template, [index of each input's value]]
        """
        values = _DistinctValues()
        templates = _DistinctValues()
        rows = []
        for task in self.tasks:
            template = {
                "stage": task.stage,
                "group": task.group,
                "after": list(task.after),
                "awaited_folder": task.awaited_folder,
                "runs_after_failure": task.runs_after_failure,
                "needs": task.needs._asdict(),
                "inputs": list(task.inputs),
            }
            value_indices = [values.add(value) for value in task.inputs.values()]
            rows.append([task.id, task.key, templates.add(template), value_indices])
        return {"code": self.code, "values": values.items, "templates": templates.items, "tasks": rows}

    @classmethod
    def from_stored(cls, content: Json) -> "Plan":
        values = content["values"]
        input_names = []
        shared_fields = []
        for template in content["templates"]:
            fields = template | {"after": tuple(template["after"]), "needs": Needs(**template["needs"])}
            input_names.append(fields.pop("inputs"))
            shared_fields.append(fields)

        tasks = []
        for name, key, template_index, value_indices in content["tasks"]:
            own_values = [values[index] for index in value_indices]
            inputs = dict(zip(input_names[template_index], own_values, strict=True))
            tasks.append(Task(id=name, key=key, inputs=inputs, **shared_fields[template_index]))
        return cls(tasks, content["code"])


class _DistinctValues:
    """A list of JSON values in which none is repeated."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._indices: dict[str, int] = {}

    def add(self, value: Any) -> int:
        """Returns the value's index."""
        # By its text: `==` would confuse 1, 1.0 and True, and two tables that differ in their order.
        text = repr(value)
        if text not in self._indices:
            self._indices[text] = len(self.items)
            self.items.append(value)
        return self._indices[text]


def by_group(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    return grouped((task.group, task) for task in tasks)
