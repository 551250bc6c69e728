"""A stored plan gives each task exactly the inputs that it was planned with."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, status, uwfmil

from uwfmil.cluster import scheduler
from uwfmil.cluster.graph import Needs, Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.workflows.stages import STEPS

# Many of these are equal in Python, and no two are the same JSON.
LOOK_ALIKES = [0, 0.0, -0.0, False, 1, 1.0, True, "1", "True", "", None, "None", 2**53, float(2**53)]
RELEASED_PLANS = sorted((ROOT / "tests" / "released").glob("*/**/plans/*.json"))

SETTINGS_HASH = re.compile("/[0-9a-f]{6,10}(?=/)")  # in the name of a task. It changes with how keys are made


def random_value(rng, depth):
    kind = rng.choice(["scalar", "scalar", "list", "table"]) if depth else "scalar"
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == "table":
        return random_table(rng, depth - 1)
    return rng.choice(LOOK_ALIKES)


def random_table(rng, depth):
    """Any few of the names, in any order."""
    names = rng.sample("abc", rng.randrange(4))
    return {name: random_value(rng, depth) for name in names}


def stored_and_read(plan, folder="state"):
    Ledger(Path(folder)).make_current(plan, plan.tasks)
    return Ledger(Path(folder)).current()[0]


@pytest.mark.parametrize("seed", range(10))
def test_each_task_is_read_back_as_it_was_planned(seed):
    rng = random.Random(seed)
    tasks = [
        Task(
            id=f"task{number}",
            stage=rng.choice(["head", "encode"]),
            key=f"key{number}",
            group=rng.choice(["a", "b"]),
            after=rng.choice([(), ("a", "b"), ("b", "a")]),
            awaited_folder=rng.choice(["", "/runs/mae"]),
            runs_after_failure=rng.random() < 0.5,
            needs=Needs(memory_gb=rng.choice([8, 8.0, 0.5]), gpu=rng.random() < 0.5),
            inputs=random_table(rng, depth=2),
        )
        for number in range(500)
    ]
    found = stored_and_read(Plan(tasks))
    assert [repr(task) for task in found.tasks] == [repr(task) for task in tasks]


@pytest.mark.parametrize(("first", "second"), [(1, 1.0), (True, 1), ({"a": 1, "b": 2}, {"b": 2, "a": 1})])
def test_a_plan_does_not_take_the_file_of_one_that_is_equal_in_python(first, second):
    for value in (first, second):
        found = stored_and_read(Plan([Task("task", "head", "key", "group", inputs={"value": value})]))
        assert repr(found.tasks[0].inputs["value"]) == repr(value)


def test_what_tasks_share_is_stored_once_in_any_order():
    methods = [{f"setting{number}": variant for number in range(100)} for variant in range(3)]
    tasks = [
        Task(f"head/{number}", "head", f"{number:024}", "head", inputs={"method": methods[number % 3], "seed": number})
        for number in range(5000)
    ]
    stored_and_read(Plan(tasks))
    (path,) = Path("state/plans").iterdir()
    assert len(json.dumps(methods[0])) > 1000
    assert path.stat().st_size / len(tasks) < 80


@pytest.mark.parametrize("path", RELEASED_PLANS, ids=lambda path: "-".join(path.relative_to(ROOT).parts[2:4]))
def test_a_released_plan_opens_and_is_stored_again_without_module_paths(path):
    plan = Ledger(path.parents[1]).plan(path.stem)
    assert len(plan.tasks) == len(json.loads(path.read_text())["tasks"])
    classes = {step_class.stage: step_class for step_class in STEPS}
    for task in plan.tasks:
        if "c35ff6e" in path.parts or task.stage in ("split", "head", "merge", "pretrain"):
            assert type(task.step) is classes[task.stage]
            assert SETTINGS_HASH.sub("", task.step.name()) == SETTINGS_HASH.sub("", task.id)
    assert stored_and_read(plan) == plan
    assert "uwfmil." not in json.dumps(plan.stored)


@pytest.mark.parametrize("release", ["8465f5d", "c35ff6e"])
def test_a_job_that_a_release_queued_is_shown_and_cancelled(release, monkeypatch):
    shutil.copytree(ROOT / "tests" / "released" / release / "sweep" / "state", "out/state")
    heads = [task for task in Ledger(Path("out/state")).current()[0].tasks if task.stage == "head"][:2]
    for task in heads:
        Path(f"out/state/done/{task.key}.json").unlink()
    Path(f"out/state/started/{heads[1].key}.json").unlink()
    # The release's record of its local run becomes that of an array of two heads.
    (job_file,) = Path("out/state/jobs").iterdir()
    record = json.loads(job_file.read_text())
    record["job"] |= {"name": "heads", "backend": "slurm", "id": "7", "elements": [[task.key] for task in heads]}
    if "folder" in record["job"]:
        record["job"]["folder"] = str(Path("out/state").resolve())
    job_file.write_text(json.dumps(record))
    commands = []

    def slurm(*command):
        commands.append(command)
        return "heads|7_0|RUNNING|None\nheads|7_1|PENDING|Resources\n"

    monkeypatch.setattr(scheduler, "_run", slurm)
    files = {path: path.read_bytes() for path in Path("out").rglob("*.json")}
    unfinished = [
        (task["id"], task["state"], task["job"]) for task in status("out")["tasks"] if task["state"] != "done"
    ]
    assert unfinished == [(heads[0].id, "running", "7_0"), (heads[1].id, "pending", "7_1")]
    assert "Cancelled 2 jobs" in uwfmil("cancel", "out").err
    assert commands[-1] == ("scancel", "7")
    # Its jobs could not read a file in today's format.
    assert {path: path.read_bytes() for path in Path("out").rglob("*.json")} == files


def test_no_two_step_classes_share_a_stage():
    assert len({step_class.stage for step_class in STEPS}) == len(STEPS)
