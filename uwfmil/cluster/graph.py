"""A plan: steps frozen as tasks, which can be scheduled and followed without importing the code that runs them."""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from uwfmil.cluster.step import Needs, Step
from uwfmil.core.files import Json
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.core.version import code_version

if TYPE_CHECKING:
    from uwfmil.cluster.ledger import Ledger

AnyStep = TypeVar("AnyStep", bound=Step)


@dataclass(frozen=True)
class Task:
    id: str
    stage: str
    key: str
    group: str
    after: Sequence[str] = ()
    awaited_folder: str = ""
    runs_after_failure: bool = False
    needs: Needs = field(default_factory=Needs)
    maker: str = ""  # module:name of what makes its step from `inputs`
    inputs: Json = field(default_factory=dict)

    @classmethod
    def of(cls, step: Step) -> "Task":
        task = cls(
            id=step.name(),
            stage=step.stage,
            key=step.key(),
            group=step.group(),
            after=step.after,
            awaited_folder=step.awaited_folder(),
            runs_after_failure=step.runs_after_failure,
            needs=step.needs(),
            maker=f"{type(step).__module__}:{type(step).__name__}",
            inputs=step.model_dump(mode="json"),
        )
        vars(task)["step"] = step  # to save making it again from its inputs
        return task

    def is_still_valid(self, ledger: "Ledger") -> bool:
        return not self.maker or self.step.is_still_valid(ledger)

    @cached_property
    def step(self) -> Step:
        return pkgutil.resolve_name(self.maker)(**self.inputs)


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]  # each after all that it waits for
    code: str = field(default_factory=code_version)

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Plan":
        return cls([Task.of(step) for step in steps])

    def steps(self, kind: type[AnyStep]) -> list[tuple[Task, AnyStep]]:
        return [(task, task.step) for task in self.tasks if task.stage == kind.stage and isinstance(task.step, kind)]

    def ends_with(self, kind: type[Step]) -> bool:
        return self.tasks[-1].stage == kind.stage

    def to_json(self) -> Json:
        """Thousands of neighbours differ in a seed alone, so each task keeps only the inputs that are new."""
        records, before = [], Task("", "", "", "")
        for task in self.tasks:
            known = before.inputs if before.maker == task.maker else {}
            new = {name: value for name, value in task.inputs.items() if name not in known or known[name] != value}
            records.append({name: getattr(task, name) for name in Task.__dataclass_fields__} | {"inputs": new})
            before = task
        return {"tasks": records, "code": self.code}

    @classmethod
    def from_json(cls, content: Json) -> "Plan":
        tasks: list[Task] = []
        for record in content["tasks"]:
            known = tasks[-1].inputs if tasks and tasks[-1].maker == record["maker"] else {}
            tasks.append(Task(**record | {"needs": Needs(*record["needs"]), "inputs": known | record["inputs"]}))
        return cls(tasks, content["code"])

    @classmethod
    def from_first_format(cls, content: Json) -> "Plan":
        """It kept untyped inputs, which a function named for each stage turns into a step."""
        tasks = []
        for name, stage, key, group, after, own, gate in content["tasks"]:
            place, gpu, tolerant, ranks, nodes = content["stages"][stage]
            needs, maker = Needs(place, gpu=gpu, ranks=ranks, nodes=nodes), f"uwfmil.workflows.first_format:{stage}"
            tasks.append(Task(name, stage, key, group, after, gate, tolerant, needs, maker, content["shared"] | own))
        return cls(tasks, content["code"])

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
    return grouped((task.group, task) for task in tasks)
