"""The state of a plan, as small files on the shared file system. There is no other state."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from uwfmil.cluster.graph import Plan, Task
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile, Json, read_json, read_json_if_there, write_json
from uwfmil.core.keys import size_and_time
from uwfmil.migrations.plans import upgrade_plan

STATE = "state"

RecordKind = Literal["plans", "jobs", "started", "done", "failed"]


@dataclass
class Job:
    """One submission: a Slurm job or job array, or a local run. It is recorded before it starts."""

    name: str
    backend: str  # slurm or local
    code: str  # the version of uwfmil that submitted it
    elements: list[list[str]]  # for each element of the array, the keys of the tasks that it runs
    id: str = ""  # Slurm's, once sbatch has answered
    cluster: str = ""
    folder: str = ""  # the state folder that it writes to

    def element_id(self, index: int) -> str:
        """Slurm's id of one element. An array of one is submitted as a plain job."""
        if len(self.elements) == 1 or not self.id:
            return self.id
        return f"{self.id}_{index}"


class Ledger:
    """The record of a run's plans, jobs and tasks, kept in its state folder with one JSON file a record.

    current.json       which plan is the current one, and which of its tasks were left to do
    plans/KEY.json     each plan that was started
    jobs/NAME.json     each submission
    started/KEY.json   each task that began. done/ and failed/ have those that ended
    logs/              what the tasks printed
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.logs = self.folder / "logs"

    def exists(self) -> bool:
        return (self.folder / "current.json").is_file() or (self.folder / "plans").is_dir()

    # Records

    def _path(self, kind: RecordKind, key: str) -> Path:
        return self.folder / kind / f"{key}.json"

    def keys(self, kind: RecordKind) -> set[str]:
        folder = self.folder / kind
        if not folder.is_dir():
            return set()
        return {path.stem for path in folder.iterdir() if path.suffix == ".json"}

    def read(self, kind: RecordKind, key: str) -> Json:
        """Empty if the record is lost or damaged."""
        return read_json_if_there(self._path(kind, key))

    def write(self, kind: RecordKind, key: str, content: Json) -> None:
        write_json(self._path(kind, key), content)

    def erase(self, kind: RecordKind, key: str) -> None:
        self._path(kind, key).unlink(missing_ok=True)

    # Tasks

    def finish(self, task: Task, cached: Iterable[Path], published: Iterable[Path], result: Json) -> None:
        """Records a task as done, with a mark of each file that it wrote. See `Outcome`."""
        marks = {}
        for path in cached:
            marks[self._relative_name(path)] = f"{path.stat().st_size}:"
        for path in published:
            marks[self._relative_name(path)] = size_and_time(path)
        self.write("done", task.key, {"outputs": marks, "result": result})

    def _relative_name(self, path: Path) -> str:
        """Relative to the run's folder where it lies inside it, so that a finished folder can be moved."""
        return str(path).removeprefix(f"{self.folder.parent}/")

    def is_intact(self, task: Task) -> bool:
        """Whether the task is done, and each file that it wrote is as it left it."""
        try:
            record = read_json(self._path("done", task.key))
            for name, mark in record["outputs"].items():
                path = name if name.startswith("/") else f"{self.folder.parent}/{name}"
                if not size_and_time(path).startswith(mark):
                    return False
        except (FileNotFoundError, PermissionError, InputError):
            return False
        return True

    def result(self, key: str) -> Json:
        """The `Outcome.result` of a task, or nothing if it is not done."""
        return dict(self.read("done", key).get("result", {}))

    def forget(self, tasks: Iterable[Task]) -> None:
        """Erases the records of tasks that are about to run again."""
        keys = {task.key for task in tasks}
        for kind in ("started", "done", "failed"):
            for key in self.keys(kind) & keys:
                self.erase(kind, key)

    def local_log(self, task: Task) -> Path:
        return self.logs / f"{task.stage}-{task.key[:12]}.log"

    def slurm_log(self, element_id: str, rank: int = 0) -> Path:
        return self.logs / f"{element_id}_{rank}_log.out"

    # Plans

    def make_current(self, plan: Plan, to_do: Iterable[Task]) -> None:
        """Stores the plan as the one that `status` describes, and the only one whose results are published."""
        if not self.read("plans", plan.key):
            self.write("plans", plan.key, plan.stored)
        write_json(self.folder / "current.json", {"plan": plan.key, "to_do": [task.key for task in to_do]})

    def plan(self, key: str) -> Plan:
        content = read_json(self._path("plans", key))
        return Plan.from_stored(upgrade_plan(content))

    def current(self) -> tuple[Plan, set[str]]:
        """The current plan, and the keys of the tasks that were left to do when it was started."""
        try:
            pointer = read_json(self.folder / "current.json")
            return self.plan(pointer["plan"]), set(pointer["to_do"])
        except (FileNotFoundError, DamagedFile):
            raise DamagedFile(
                f"{self.folder.parent} has lost the record of its plan; "
                "run the command that made it again, which keeps the finished work."
            ) from None

    # Jobs

    def add_job(self, job: Job) -> None:
        """Records a job, or updates its record."""
        job.folder = self._real_folder
        previous = self.read("jobs", job.name)
        # The count comes first, because the clocks of two login nodes can differ.
        order = previous.get("order", [len(self.keys("jobs")), time.time()])
        self.write("jobs", job.name, {"job": asdict(job), "order": order})

    def jobs(self) -> list[Job]:
        """Oldest first."""
        records = [self.read("jobs", name) for name in self.keys("jobs")]
        records = [record for record in records if record]
        records.sort(key=lambda record: record["order"])
        return [Job(**record["job"]) for record in records]

    def owns(self, job: Job) -> bool:
        """False in a copy of a folder, which has the records of the original's jobs."""
        return not job.folder or job.folder == self._real_folder

    @cached_property
    def _real_folder(self) -> str:
        return str(self.folder.resolve())
