"""Sweeps on a real Slurm cluster. Whatever goes wrong, the predictions must be those of an undisturbed local run."""

import os
import re
import shlex
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from in_process import without_workers
from PIL import Image
from support import CLASSES, ROOT, SMALL, predictions, spawn, status, uwfmil, wait_for

from uwfmil.cluster.claim import holder
from uwfmil.cluster.ledger import Ledger
from uwfmil.core.spreadsheet import read_csv, write_csv

pytestmark = pytest.mark.xdist_group("slurm")

SLURM = ("--slurm", "--wait")
HELD = "[stages.head]\nsbatch.hold = true\n"
PACKED = "[stages.head]\npack = 2\n"  # so that both heads share one start of Python


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """This scheduler serves nobody else, and need not be spared."""
    monkeypatch.setattr("uwfmil.cluster.status.MIN_POLL_SECONDS", 0.3)
    monkeypatch.setattr("uwfmil.cluster.status.MAX_POLL_SECONDS", 0.3)
    monkeypatch.setattr("uwfmil.cluster.placement.ENDING_POLL_SECONDS", 0.3)
    monkeypatch.setattr("uwfmil.cluster.executor.SEARCH_PAUSE_SECONDS", 0.5)


class Study:
    """A sweep of two heads, which has been run locally to give the expected predictions."""

    def __init__(self, cohort, encoder, folder, cache, *extra):
        self.bare = ("sweep", "--data", cohort, *CLASSES, "--encoder", encoder, *SMALL, "--no-report")
        self.bare += ("--seeds=1", "--folds=2", *extra)
        self.command = (*self.bare, "--cache", cache)
        self.local = folder / "local"
        with without_workers():
            uwfmil(*self.command, "--out", self.local)
        self.expected = predictions(self.local)

    def skip_to_heads(self, heads_left=2):
        """Gives `out` the local run's work up to its last heads, for a test that is not about the earlier stages."""
        shutil.copytree(self.local, "out", ignore=shutil.ignore_patterns("*.csv", "jobs", "logs", ".uwfmil-written"))
        ledger = Ledger(Path("out/state"))
        *tasks, merge = ledger.current()[0].tasks
        for head in tasks[-heads_left:]:
            for kind in ("model", "outputs"):
                Path("out", ledger.result(head.key)[kind]).unlink()
        ledger.forget([*tasks[-heads_left:], merge])

    def finish(self, out="out"):
        ran = uwfmil(*self.command, "--out", out, *SLURM)
        assert predictions(out) == self.expected
        return ran


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def short(cohort, encoder, cache, tmp_path_factory):
    return Study(cohort, encoder, tmp_path_factory.mktemp("short"), cache)


@pytest.fixture(scope="module")
def long(cohort, encoder, cache, tmp_path_factory):
    """Its two heads train for some seconds, so that they can be caught at it."""
    slow = ("--set=head.epochs=1200", "--set=head.patience=1200", "--set=sweep.checkpoint_seconds=0.2")
    return Study(cohort, encoder, tmp_path_factory.mktemp("long"), cache, *slow)


def heads(out="out"):
    return [task for task in status(out)["tasks"] if task["stage"] == "head"]


def catch_training(cluster, study, profile="", heads_left=2):
    """Lets the last head start, and returns the job ids of both once it has a checkpoint. The other is held or done."""
    study.skip_to_heads(heads_left)
    Path("cluster.toml").write_text(profile + HELD)
    uwfmil(*study.command, "--out", "out", "--slurm")
    Path("cluster.toml").write_text(profile)
    other, caught = (task["job"] for task in heads())
    cluster.run("scontrol", "release", caught)
    wait_for(lambda: list(Path("out/state/checkpoints").glob("*.safetensors")), "a checkpoint")
    return caught, other


def log_of(job):
    return Path(f"out/state/logs/{job}_0_log.out").read_text()


def times_submitted(out="out"):
    return Counter(key for job in Ledger(Path(out, "state")).jobs() for element in job.elements for key in element)


def test_the_whole_graph_runs_with_awkward_paths_from_inside_an_allocation(cluster, short, cohort, encoder):
    place = Path("étude d'œil $(touch x) 1").absolute()
    data = shutil.copytree(cohort.parent, place / "mes données") / cohort.name
    (place / "p.toml").write_text('max_array_size = 2\nsetup = ["echo set up"]\nsbatch.comment = "a; `touch x` \'b\'"')
    arguments = [data if argument == cohort else argument for argument in short.bare]
    arguments += ["--out", place / "out", "--profile", place / "p.toml", "--set=sweep.chunk=11", *SLURM]
    command = shlex.join([sys.executable, "-m", "uwfmil", *map(str, arguments)])
    cluster.run("sbatch", "--wait", "--mem-per-cpu=50", "-n", "2", "-o", "outer.log", "--wrap", command)

    assert predictions(place / "out") == short.expected  # with a cache of its own, so the features agree too
    sizes = [(job.name.split("-")[1], len(job.elements)) for job in Ledger(place / "out" / "state").jobs()]
    assert sizes == [
        ("prepare", 2),
        ("prepare", 1),
        ("split", 1),
        ("encode", 2),
        ("encode", 1),
        ("head", 2),
        ("merge", 1),
    ]
    assert cluster.field(Ledger(place / "out" / "state").jobs()[-1].id, "comment") == "a; `touch x` 'b'"
    assert "set up" in uwfmil("logs", place / "out", "merge").out
    assert not list(Path().rglob("x"))
    assert "already done" in uwfmil(*arguments).err


def test_a_killed_task_and_a_cancelled_one_are_explained_and_retried(plain_cluster, long):
    caught, other = catch_training(plain_cluster, long)
    plain_cluster.kill_task(caught)
    plain_cluster.run("scancel", other)
    plain_cluster.drain()
    assert [task["cause"] for task in heads()] == ["cancelled", "killed"]
    assert "0 of 2" in uwfmil("report", "out", expect=1).out
    long.finish()


def test_a_retry_goes_in_while_other_tasks_wait(cluster, short):
    short.skip_to_heads()
    Path("cluster.toml").write_text(HELD)
    uwfmil(*short.command, "--out", "out", "--slurm")
    first, second = (task["job"] for task in heads())
    cluster.run("scancel", first)
    assert [(task["state"], task["cause"]) for task in heads()] == [("failed", "cancelled"), ("pending", "")]
    (retry,) = uwfmil(*short.command, "--out", "out", "--slurm").out.split()
    cluster.run("scontrol", "release", second)
    wait_for(lambda: heads()[1]["state"] == "done", "the other head")
    assert status("out")["stages"]["merge"]["pending"] == 1  # it now waits for the retry too
    cluster.run("scontrol", "release", retry)
    short.finish()
    assert sorted(times_submitted().values())[-2:] == [1, 2]


def test_preemption_and_the_time_limit_both_resume(cluster, long):
    caught, other = catch_training(cluster, long, 'setup = ["set -euo pipefail"]\n')
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=4")  # the pretraining test has none
    try:
        cluster.preempt(cluster.field(caught, "nodelist"))
        wait_for(lambda: "Resuming in epoch" in log_of(caught), "the preempted head to resume")
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=0")
    assert "DUE TO PREEMPTION" in log_of(caught)
    cluster.run("scancel", "--signal=USR2", caught)
    cluster.run("scontrol", "release", other)
    long.finish()
    assert log_of(caught).count("Resuming in epoch") == 2
    assert log_of(other).count("Running head") == 1  # requeueing the last element must not requeue its array
    assert set(times_submitted().values()) == {1}


def test_running_out_of_requeues_is_a_time_limit(cluster, long):
    caught, _ = catch_training(cluster, long, "max_requeues = 0\n")
    cluster.run("scancel", "--signal=USR2", caught)
    wait_for(lambda: heads()[1]["state"] == "failed", "the head to stop")
    assert heads()[1]["cause"] == "time limit"
    assert heads()[1]["log"].endswith(f"{caught}_0_log.out")
    assert "Cancelled" in uwfmil("cancel", "out").err
    cluster.drain()
    assert status("out")["pending"] == status("out")["running"] == 0


def test_a_node_is_lost(cluster, long):
    caught, _ = catch_training(cluster, long, heads_left=1)
    node = cluster.field(caught, "nodelist")
    cluster.kill_slurmd(node)
    try:
        wait_for(lambda: "down" in cluster.run("sinfo", "-h", "-n", node, "-o", "%t"), "Slurm to notice")
    finally:
        cluster.start_slurmd(node)
    long.finish()


def test_sbatch_refuses_partway_and_packing_fits_the_limit(cluster, short):
    Path("cluster.toml").write_text("[stages.prepare]\nsbatch.hold = true")
    limit = ("sacctmgr", "-i", "modify", "user", "root", "set")
    cluster.run(*limit, "MaxSubmitJobs=4")
    try:
        wait_for(lambda: "MaxSubmitJobs=4" in cluster.run("scontrol", "show", "assoc_mgr", "flags=assoc"), "the limit")
        assert "after accepting 3" in uwfmil(*short.command, "--out", "out", "--slurm", expect=1).err
        assert {task["cause"] for task in status("out")["failures"]} == {"not submitted"}
        cluster.run("scontrol", "release", status("out")["tasks"][0]["job"])
        cluster.drain()
        Path("cluster.toml").write_text("max_submit = 2")
        assert len(short.finish().out.partition("\n\n")[0].split()) == 2
        assert [len(element) for element in Ledger(Path("out/state")).jobs()[-2].elements] == [2]
    finally:
        cluster.run(*limit, "MaxSubmitJobs=-1")


def test_two_people_submit_at_once_and_ctrl_c_leaves_the_jobs(cluster, short, monkeypatch):
    wrap(monkeypatch, "squeue", 'echo $PPID >>asked; "$real" "$@"')
    short.skip_to_heads()
    Path("cluster.toml").write_text(HELD)
    people = [spawn(*short.command, "--out", "out", "--slurm", *wait) for wait in ((), ("--wait",))]
    assert people[0].wait() == 0
    while "Submitted" not in (line := people[1].stderr.readline()) and "Already queued" not in line:
        assert line
    wait_for(lambda: holder(Path("out/state")) is None, "the second to finish submitting")
    Path("asked").write_text("")
    wait_for(lambda: str(people[1].pid) in Path("asked").read_text().split(), "it to poll the queue")
    people[1].send_signal(signal.SIGINT)
    assert "still running" in people[1].stderr.read()
    assert people[1].wait() == 130
    assert "still working" in uwfmil(*short.command, "--out", "out", expect=2).err
    cluster.run("scontrol", "release", heads()[0]["job"].partition("_")[0])
    short.finish()
    assert set(times_submitted().values()) == {1}


def test_a_full_disk_and_then_a_truncated_cache_file(cluster, short):
    disk = cluster.folder / "small-disk"
    command = (*short.bare, "--out", disk / "out")
    Path("cluster.toml").write_text("[stages.prepare]\nsbatch.hold = true")
    try:
        first = uwfmil(*command, "--slurm").out.split()[0]
        with (disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(disk).free - 1_000_000)
        cluster.run("scontrol", "release", first)
        cluster.drain()
        causes = {task["stage"]: task["cause"] for task in status(disk / "out")["failures"]}
        assert (causes["prepare"], causes["encode"]) == ("disk full", "blocked")
        assert "free some" in uwfmil(*command, "--slurm", expect=2).err

        (disk / "ballast").unlink()
        Path("cluster.toml").write_text(HELD)
        uwfmil(*command, "--slurm")
        wait_for(lambda: status(disk / "out")["stages"]["encode"]["done"], "encoding")
        os.truncate(next((disk / "out" / "cache" / "features").rglob("*.pack")), 900)
        cluster.run("scontrol", "release", heads(disk / "out")[0]["job"].partition("_")[0])
        cluster.drain()
        assert predictions(disk / "out") == short.expected
    finally:
        cluster.clear()
        shutil.rmtree(disk / "out", ignore_errors=True)
        (disk / "ballast").unlink(missing_ok=True)


def test_init_then_sweep_asks_for_one_gpu_a_head_exactly_as_the_dry_run_said(cluster, own_cohort, encoder):
    os.chdir(own_cohort.parent)
    uwfmil("init")
    command = ("sweep", "--slurm", "--encoder", encoder, "--folds=2", "--seeds=11")
    Path("cluster.toml").write_text("sbatch.hold = true\n" + Path("cluster.toml").read_text())
    shown = uwfmil(*command, "--dry-run").out
    assert not cluster.queued()
    uwfmil(*command)
    jobs = Ledger(Path("runs/sweep/state")).jobs()
    for job in jobs:
        script = Path(f"runs/sweep/state/logs/{job.id}_submission.sh").read_text()
        assert ("--gres=gpu:1" in script) == (job.name.split("-")[1] in ("encode", "head"))
        named = [line for line in script.splitlines() if "--dependency" not in line]
        assert "\n".join(named) in "\n".join(line for line in shown.splitlines() if "--dependency" not in line)
    assert [len(job.elements) for job in jobs if "head" in job.name] == [20, 2]  # this cluster's MaxArraySize
    # Its GPUs are scheduled, but not real: a job that finds none must fail, and not use the CPU.
    cluster.run("scontrol", "release", ",".join(job.id for job in jobs[:3]))
    failures = wait_for(lambda: status("runs/sweep")["failures"], "the encoder to fail")
    assert "torch sees none" in failures[0]["message"]


def test_queued_tasks_keep_their_table_settings_and_source(cluster, short, cohort, own_cohort, tmp_path):
    shutil.copytree(ROOT / "uwfmil", "uwfmil")  # in the folder that jobs start in, and first on their path
    Path("uwfmil/__init__.py").write_text("half an edit (")
    Path("s.toml").write_text("head.learning_rate = 0.001")
    profile = f'setup = ["export PYTHONPATH={tmp_path}"]\n[stages.prepare]\nsbatch.hold = true\n'
    Path("cluster.toml").write_text(profile + PACKED)
    command = [own_cohort if argument == cohort else argument for argument in short.command]
    first = uwfmil(*command, "s.toml", "--out", "out", "--slurm").out.split()[0]
    Path("s.toml").write_text("head.learning_rate = 0.5")
    own_cohort.unlink()
    cluster.run("scontrol", "release", first)
    uwfmil("status", "out", "--watch")
    assert predictions("out") == short.expected


def wrap(monkeypatch, program, script):
    """A site's wrapper, which has the real program in $real."""
    Path("wrappers").mkdir(exist_ok=True)
    Path("wrappers", program).write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{script}\n")
    Path("wrappers", program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('wrappers').absolute()}:{os.environ['PATH']}")


def test_a_site_with_its_own_variables_wrappers_and_a_slow_sbatch(cluster, short, monkeypatch):
    short.skip_to_heads()
    name = re.search(r"ClusterName\s*= (\S+)", cluster.run("scontrol", "show", "config"))[1]
    setup = f"export SLURM_CONF={os.environ['SLURM_CONF']} PATH={shlex.quote(os.environ['PATH'])}"
    Path("cluster.toml").write_text(f'partition = "main"\nsetup = ["{setup}"]')
    site = {"EXPORT": "NONE", "PARTITION": "nowhere", "TIMELIMIT": "1", "WAIT": "1", "GRES": "gpu:99", "CLUSTERS": name}
    timeout = 'touch once; "$real" "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv" >&2; exit 1'
    wrap(
        monkeypatch,
        "sbatch",
        f'if [ ! -e once ]; then {timeout}; fi\necho "Note: job 5 limits"; "$real" --parsable "$@"',
    )
    wrap(monkeypatch, "squeue", '[[ $* == *--format* ]] && echo "Welcome | to | the | site"; "$real" "$@"')
    with monkeypatch.context() as patch:
        for variable, value in site.items():
            patch.setenv(f"SBATCH_{variable}", value)
        ran = uwfmil(*short.command, "--out", "out", "--slurm")
    assert "also takes SBATCH_EXPORT" in ran.err and "Ignoring SBATCH_GRES, SBATCH_PARTITION" in ran.err
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CLUSTERS", "elsewhere")
        uwfmil("status", "out", "--watch")
    assert predictions("out") == short.expected
    jobs = Ledger(Path("out/state")).jobs()
    assert cluster.run("squeue", "-h", "--states=all", "-n", jobs[0].name, "-o", "%F").split()[-1:] == [jobs[0].id]
    assert set(times_submitted().values()) == {1} and jobs[0].cluster == name


def test_cancelling_and_running_again_at_once(cluster, long):
    catch_training(cluster, long, heads_left=1)
    uwfmil("cancel", "out")
    long.finish()


def test_jobs_of_a_deleted_or_copied_folder_are_not_taken_for_its_own(cluster, short):
    Path("cluster.toml").write_text("sbatch.hold = true")
    theirs = uwfmil(*short.command, "--out", "out", "--slurm").out.split()
    shutil.move("out", "copy")
    assert "None of its" in uwfmil("cancel", "copy").err
    ours = uwfmil(*short.command, "--out", "out", "--slurm").out.split()
    assert cluster.field(ours[0], "name") == cluster.field(theirs[0], "name")
    assert status("out")["tasks"][0]["job"] == ours[0]
    uwfmil("cancel", "out")
    wait_for(lambda: {job.partition("_")[0] for job in cluster.queued()} == set(theirs), "ours alone to leave")


def test_a_site_that_leaves_hopeless_jobs_pending(cluster, short, monkeypatch):
    wrap(monkeypatch, "sbatch", '"$real" --kill-on-invalid-dep=no "$@"')
    Path("cluster.toml").write_text("[stages.prepare]\nsbatch.hold = true")
    cluster.run("scancel", uwfmil(*short.command, "--out", "out", "--slurm").out.split()[0])
    uwfmil("status", "out", "--watch", expect=1)
    cluster.drain()
    assert {task["cause"] for task in heads()} == {"blocked"}


def test_waiting_never_shows_another_studys_results(cluster, short):
    short.skip_to_heads()
    Path("cluster.toml").write_text(HELD)
    first = spawn(*short.command, "--out", "out", *SLURM)
    while "merge" not in (line := first.stderr.readline()):
        assert line
    uwfmil(*short.command, "--set=head.epochs=1", "--out", "out", "--slurm")
    out, err = first.communicate()
    assert (first.returncode, "Another study" in err, "QWK" in out) == (1, True, False)


def test_train_gives_the_same_model_on_slurm(cluster, short):
    Path("cluster.toml").write_text(PACKED)
    command = ["train", *(each for each in short.command[1:] if each not in ("--no-report", "--seeds=1"))]
    uwfmil(*command, "--out=local.safetensors")
    uwfmil(*command, "--out=queued.safetensors", *SLURM)
    assert Path("local.safetensors").read_bytes() == Path("queued.safetensors").read_bytes()


def test_an_unknown_partition_is_bad_input_and_a_dead_squeue_is_unknown(cluster, short, monkeypatch):
    Path("cluster.toml").write_text('partition = "nowhere"')
    assert "partition" in uwfmil(*short.command, "--out", "out", "--slurm", expect=2).err
    Path("cluster.toml").write_text("sbatch.hold = true")
    uwfmil(*short.command, "--out", "out", "--slurm")
    assert "arrays of up to 20" in uwfmil("doctor").out
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        counts = status("out")
    assert (counts["failed"], counts["unknown"]) == (0, 6)


def test_two_targets_of_real_images_on_slurm(cluster, real_data, encoder):
    rows = read_csv(real_data / "tumour/labels.csv")[::5]
    for number, row in enumerate(rows):
        width, height = Image.open(real_data / "tumour" / row["image"]).size
        row["square"] = "yes" if width == height else "no"
        if number % 7 == 0:
            row["square"] = ""
    write_csv(Path("t.csv"), list(rows[0]), rows)
    Path("cluster.toml").write_text("[stages.head]\npack = 4")
    data = ("--data=t.csv", "--image-root", real_data / "tumour", "--target=label", "--target=square", "--folds=2")
    command = ("sweep", *data, *SMALL, "--encoder", encoder, "--seeds=1", "--no-report", "--cache=cache")
    uwfmil(*command, "--out=queued", "--slurm", "--wait")
    with without_workers():
        uwfmil(*command, "--out=local")
    assert predictions("queued") == predictions("local")
    assert Counter(row["target"] for row in predictions("local")) == {"label": 33, "square": 28}
