"""What a login node waits for: --help, planning 2,000 runs on 10,000 images, and their status."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, Setup, seconds
from uwfmil.cluster.graph import Plan
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.local import Pool, run_locally
from uwfmil.cluster.step import Context, Outcome, Step
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.keys import key_of
from uwfmil.core.spreadsheet import write_csv
from uwfmil.features.store import ArrayStore
from uwfmil.migrations.cache_layout import entry_file
from uwfmil.workflows.sweep.definition import resolve_study
from uwfmil.workflows.sweep.plan import SweepPlanner
from uwfmil.workflows.sweep.preflight import read_cohorts
from uwfmil.workflows.sweep.stamps import ImageStamps

IMAGES, SEEDS = 10_000, 200
ENCODERS = ["timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k"]


def _uwfmil(*arguments: object) -> float:
    return seconds(
        partial(subprocess.run, [sys.executable, "-m", "uwfmil", *map(str, arguments)], capture_output=True, check=True)
    )


def _half_finish(ledger: Ledger, plan: Plan) -> None:
    """Half done and half failed, since a failure is the record that status must open."""
    ledger.make_current(plan, plan.tasks)
    ledger.add_job(Job("local-benchmark", "local", plan.code, [[task.key for task in plan.tasks]]))
    for task in plan.tasks[::2]:
        ledger.finish(task, [], [], {})
    for task in plan.tasks[1::2]:
        ledger.write("failed", task.key, {"cause": "exception", "message": "planted", "log": ""})


class Idle(Step):
    stage = "idle"

    number: int

    def group(self) -> str:
        return f"idle/{self.number // 1000}"

    def key(self) -> str:
        return str(self.number)

    def run(self, context: Context) -> Outcome:
        return Outcome()


def _schedule(folder: Path, count: int) -> Row:
    """Groups of 1,000, each of which waits for the one before. The time includes each task's two records."""
    groups = [f"idle/{number}" for number in range(count // 1000)]
    steps = [Idle(number=n, after=tuple(groups[: n // 1000][-1:])) for n in range(count)]
    plan, start = Plan.of(steps), time.perf_counter()
    done = run_locally(Ledger(folder / str(count)), plan, Pool(), lambda _: None)
    return Row(f"Run {count:,} empty tasks locally", time.perf_counter() - start, "s", agrees=done == count)


def _read_bags(folder: Path) -> Row:
    """From the page cache, against the first release's file for each image."""
    packed, single = ArrayStore(folder / "packed"), ArrayStore(folder / "single")
    hashes, rng = [key_of(number) * 2 for number in range(2000)], np.random.default_rng(0)
    with packed.writing() as keep:
        for sha256 in hashes:
            arrays = {kind: rng.random((25, 768), np.float32) for kind in ("cls", "mean")} | {
                "places": np.zeros((25, 2))
            }
            keep(sha256, arrays, {})
            write_arrays(entry_file(single.folder, sha256), arrays, {})
    theirs = seconds(lambda: [read_arrays(entry_file(single.folder, each), ("mean", "places")) for each in hashes])
    ours = seconds(
        lambda: [store.read(each, ("mean", "places")) for store in [ArrayStore(packed.folder)] for each in hashes]
    )
    return Row("Read and check a bag of ViT-B features", ours / 2, "ms", theirs / 2)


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
    definition = resolve_study(
        None, {"source": str(table)}, {"sweep.encoders": ENCODERS, "sweep.seeds": list(range(SEEDS))}
    )
    stamps = ImageStamps(out / "state")
    cohorts = stamps.trace(read_cohorts(definition.datasets))
    planner = SweepPlanner(definition, cohorts, stamps, out, out / "cache", "cpu")
    _half_finish(Ledger(out / "state"), planner.plan(with_report=False))
    yield Row("Their status", _uwfmil("status", out), "s")
    yield from (_schedule(setup.scratch, count) for count in (4000, 40_000))
    yield _read_bags(setup.scratch)
