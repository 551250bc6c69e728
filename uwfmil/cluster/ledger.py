"""The state of a plan, as small files on the shared file system: the only state there is."""

import os
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile, Json, read_json, read_json_if_there, write_json
from uwfmil.core.keys import size_and_time

STATE = "state"


@dataclass
class Job:
    """One submission: a Slurm job or array, or a local run. It is recorded before it starts."""

    name: str
    backend: str
    code: str
    elements: list[list[str]]  # the keys of the tasks that each element runs
    id: str = ""
    cluster: str = ""
    folder: str = ""  # the state that it writes to

    def element_id(self, index: int) -> str:
        return self.id if len(self.elements) == 1 or not self.id else f"{self.id}_{index}"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.logs = self.folder / "logs"

    def _record(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.json"

    def keys(self, kind: str) -> set[str]:
        """Of the tasks that are `started`, `done` or `failed`."""
        folder = self.folder / kind
        return {path.stem for path in folder.iterdir() if path.suffix == ".json"} if folder.is_dir() else set()

    def read(self, kind: str, key: str) -> Json:
        return read_json_if_there(self._record(kind, key))

    def result(self, key: str) -> Json:
        return dict(self.read("done", key).get("result", {}))

    def write(self, kind: str, key: str, content: Json) -> None:
        write_json(self._record(kind, key), content)

    def erase(self, kind: str, key: str) -> None:
        self._record(kind, key).unlink(missing_ok=True)

    def forget(self, tasks: Iterable[Task]) -> None:
        wanted = {task.key for task in tasks}
        for kind in ("started", "done", "failed"):
            for key in self.keys(kind) & wanted:
                self.erase(kind, key)

    def finish(self, task: Task, cached: Iterable[Path], published: Iterable[Path], result: Json) -> None:
        """A cached file is named by its content, so its size is enough. Others can be overwritten."""
        marks = {self._short(path): f"{path.stat().st_size}:" for path in cached}
        marks |= {self._short(path): size_and_time(path) for path in published}
        self.write("done", task.key, {"outputs": marks, "result": result})

    def _short(self, path: Path) -> str:
        # Relative where it can be, so that a finished folder can be moved.
        return str(path).removeprefix(f"{self.folder.parent}/")

    def is_intact(self, task: Task) -> bool:
        try:
            record = read_json(self._record("done", task.key))
            for name, mark in record["outputs"].items():
                status = os.stat(name if name[0] == "/" else f"{self.folder.parent}/{name}")  # noqa: PTH116 (speed)
                if not f"{status.st_size}:{status.st_mtime_ns}".startswith(mark):
                    return False
        except (FileNotFoundError, PermissionError, InputError):
            return False
        return True

    def to_do(self, plan: Plan, done: set[str]) -> list[Task]:
        """Works back from the last task, so a purged cache is not rebuilt for runs that have finished."""
        wanted, missing = {plan.tasks[-1].group}, []
        for task in reversed(plan.tasks):
            if task.group in wanted:
                absent = task.key not in done or not self.is_intact(task) or not task.is_still_valid(self)
                if absent:
                    missing.append(task)
                if absent or task.runs_after_failure:
                    wanted.update(task.after)
        if missing and missing[0] is not plan.tasks[-1]:
            missing.insert(0, plan.tasks[-1])
        return missing[::-1]

    def make_current(self, plan: Plan, to_do: Iterable[Task]) -> None:
        """Makes it the plan that `status` describes, and the only one whose results are published."""
        if not self.read("plans", plan.key):
            self.write("plans", plan.key, plan.to_json())
        write_json(self.folder / "current.json", {"plan": plan.key, "to_do": [task.key for task in to_do]})

    def plan(self, key: str) -> Plan:
        content = read_json(self._record("plans", key))
        return Plan.from_first_format(content) if "shared" in content else Plan.from_json(content)

    def exists(self) -> bool:
        return (self.folder / "current.json").is_file() or (self.folder / "plans").is_dir()

    def current(self) -> tuple[Plan, set[str]]:
        """The plan, and the keys of the tasks that it had left to do."""
        try:
            pointer = read_json(self.folder / "current.json")
            return self.plan(pointer["plan"]), set(pointer["to_do"])
        except (FileNotFoundError, DamagedFile):
            remedy = "run the command that made it again, which keeps the finished work"
            raise DamagedFile(f"{self.folder.parent} has lost the record of its plan; {remedy}.") from None

    def owns(self, job: Job) -> bool:
        """A copy of a folder has the records of the original's jobs."""
        return job.folder in ("", self._real_folder)

    @cached_property
    def _real_folder(self) -> str:
        return str(self.folder.resolve())

    def add_job(self, job: Job) -> None:
        job.folder = self._real_folder
        previous = self.read("jobs", job.name)
        order = previous.get("order", [len(self.keys("jobs")), time.time()])
        self.write("jobs", job.name, {"job": asdict(job), "order": order})

    def jobs(self) -> list[Job]:
        """Oldest first."""
        records = filter(None, (self.read("jobs", name) for name in self.keys("jobs")))
        return [Job(**record["job"]) for record in sorted(records, key=lambda record: record["order"])]

    def local_log(self, task: Task) -> Path:
        return self.logs / f"{task.stage}-{task.key[:12]}.log"

    def slurm_log(self, element_id: str, rank: int = 0) -> Path:
        return self.logs / f"{element_id}_{rank}_log.out"
