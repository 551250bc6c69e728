"""What a login node waits for: --help, planning 2,000 runs on 10,000 images, and their status."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.timing import Row, Setup, seconds
from uwfmil.cluster.graph import Plan
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.core.spreadsheet import write_csv
from uwfmil.workflows.sweep.definition import define
from uwfmil.workflows.sweep.plan import SweepPlanner
from uwfmil.workflows.sweep.preflight import check_cohorts, read_cohorts
from uwfmil.workflows.sweep.stamps import Stamps

IMAGES, SEEDS = 10_000, 200
ENCODERS = ["timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k"]


def _uwfmil(*arguments: object) -> float:
    return seconds(
        partial(subprocess.run, [sys.executable, "-m", "uwfmil", *map(str, arguments)], capture_output=True, check=True)
    )


def _half_finish(ledger: Ledger, plan: Plan) -> None:
    """Half done and half failed, since a failure is the record that status must open."""
    ledger.adopt(plan, plan.tasks)
    ledger.add_job(Job("local-benchmark", "local", plan.code, [[task.key for task in plan.tasks]]))
    for task in plan.tasks[::2]:
        ledger.finish(task, [], [], {})
    for task in plan.tasks[1::2]:
        ledger.write("failed", task.key, {"cause": "exception", "message": "planted", "log": ""})


def measure(setup: Setup) -> Iterator[Row]:
    yield Row("uwfmil --help", _uwfmil("--help"), "s")
    table, out = setup.scratch / "labels.csv", setup.scratch / "out"
    for number in range(IMAGES):
        (setup.scratch / f"{number}.jpg").touch()
    rows = ({"image": f"{n}.jpg", "label": n // 2 % 5, "patient": n // 2} for n in range(IMAGES))
    write_csv(table, ("image", "label", "patient"), rows)
    (profile := setup.scratch / "cluster.toml").write_text("max_array_size = 1000")  # so that no Slurm is asked
    encoders = [part for name in ENCODERS for part in ("--encoder", name)]
    sweep = (
        "sweep",
        "--data",
        table,
        *encoders,
        "--seeds",
        SEEDS,
        "--out",
        out,
        "--slurm",
        "--dry-run",
        "--profile",
        profile,
    )
    yield Row("Plan 2,000 runs on 10,000 images", _uwfmil(*sweep), "s")
    definition = define(None, {"source": str(table)}, {"sweep.encoders": ENCODERS, "sweep.seeds": list(range(SEEDS))})
    cohorts = read_cohorts(definition.study)
    planner = SweepPlanner(definition, cohorts, Stamps(out / "state"), out, out / "cache", "cpu")
    _half_finish(Ledger(out / "state"), planner.plan(check_cohorts(definition, cohorts), False))
    yield Row("Their status", _uwfmil("status", out), "s")
