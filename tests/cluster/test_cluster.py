"""The parts of the cluster layer that need no Slurm."""

import os
import re
import time
from pathlib import Path

import pytest
from in_process import without_workers
from support import CLASSES, ROOT, SMALL, pinned, predictions, spawn, status, uwfmil, wait_for

from uwfmil.cluster import claim
from uwfmil.cluster import status as reading
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.local import Pool, run_locally
from uwfmil.cluster.profile import Profile, load_profile
from uwfmil.cluster.step import Outcome, Step
from uwfmil.cluster.submit import preview_batches
from uwfmil.core.errors import InputError
from uwfmil.core.keys import key_of
from uwfmil.method import Method
from uwfmil.workflows.stages import STEPS
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.folder import SweepFolder


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0. \nsrun: error: n1: task 0: Killed",
            "out of memory",
        ),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "time limit"),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE ***", "node lost"),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "cancelled"),
        ("DUE TO TIME LIMIT\nStarting with JobEnvironment()\nsrun: error: n1: task 0: Killed", "killed"),
        ("", "no result"),
    ],
)
def test_a_job_that_slurm_has_forgotten_is_explained_by_its_log(monkeypatch, line, cause):
    monkeypatch.setattr(reading.scheduler, "_run", lambda *_: "")
    ledger, task = Ledger(Path("state")), Task("t", "head", "k", "g")
    ledger.make_current(Plan([task]), [task])
    ledger.add_job(Job("name", "slurm", "", [["k"]], "7"))
    ledger.logs.mkdir()
    ledger.slurm_log("7").write_text(line)
    assert [each.cause for each in reading.read_status(ledger).failures] == [cause]


def submitted(monkeypatch, state):
    """Job 7 holds two packed tasks, the first of which has recorded a failure."""
    monkeypatch.setattr(
        reading.scheduler, "_run", lambda *command: {"squeue": f"name|7|{state}|None"}.get(command[0], "")
    )
    tasks = [Task("a", "encode", "a", "e"), Task("b", "encode", "b", "e"), Task("h", "head", "h", "h", ("e",))]
    ledger, plan = Ledger(Path("state")), Plan(tasks)
    ledger.make_current(plan, tasks)
    ledger.add_job(Job("name", "slurm", plan.code, [["a", "b"]], "7"))
    ledger.write("failed", "a", {"job": "name", "cause": "exception", "message": "", "log": ""})
    return ledger, [
        batch.script() for batch in preview_batches(ledger, plan, Profile(sbatch={"nice": 0, "threads-per-core": 1}))
    ]


def test_a_requeued_job_is_pending_whatever_its_last_attempt_recorded(monkeypatch):
    ledger, (head,) = submitted(monkeypatch, "PENDING")
    assert reading.read_status(ledger).tasks[0].state == "pending"
    assert all(f"{line}\n" in head for line in ("--dependency=afterok:7", "--nice=0", "--threads-per-core=1"))


def test_a_packed_job_with_a_failure_in_it_does_not_doom_those_that_wait_for_the_retry(monkeypatch):
    _, (_, head) = submitted(monkeypatch, "RUNNING")
    assert re.search(r"--dependency=afterok:uwfmil-encode-\w+,afterany:7\n", head)


def test_a_claim_from_another_host_holds_until_its_heartbeat_stops():
    Path("claim").write_text("token elsewhere/1 1")
    assert claim.holder(Path()) == "token"
    os.utime("claim", (0, time.time() - 2 * claim.STALE_SECONDS))
    with claim.claimed(Path()) as token:
        assert claim.holder(Path()) == token != "token"
    assert claim.holder(Path()) is None


def test_the_first_worker_settles_the_precision(encoder, monkeypatch):
    def resolved(asked, here):
        monkeypatch.setattr("uwfmil.workflows.sweep.feature_set.resolve_precision", lambda *_: here)
        method = Method(encode={"precision": asked})
        features = FeatureSet(weights=pinned(str(encoder)), weights_id="t", method=method, cache="c", device="cpu")
        return features.resolve(SweepFolder(Ledger(Path("state")))).precision

    assert [resolved("auto", "bf16"), resolved("auto", "fp32"), resolved("fp32", "bf16")] == ["bf16", "bf16", "fp32"]


class Note(Step):
    """A stage that uwfmil has never heard of."""

    stage = "note"

    text: str
    copies: int = 1

    def name(self):
        return f"note/{self.text}"

    def key(self):
        return key_of(self.text, self.copies)

    def run(self, context):
        Path(self.text).write_text(self.text * self.copies)
        return Outcome([Path(self.text).absolute()])


def test_any_step_is_stored_run_and_found_done(monkeypatch):
    monkeypatch.setattr("uwfmil.cluster.graph._step_classes", lambda: {"note": Note})
    steps = [Note(text="a", copies=2), Note(text="b", copies=2), Note(text="c")]
    ledger, plan = Ledger(Path("state")), Plan.of(steps)
    assert [run_locally(ledger, plan, Pool(), lambda _: None) for _ in range(2)] == [3, 0]
    assert [Path(name).read_text() for name in "abc"] == ["aa", "bb", "c"]
    assert [step for _, step in ledger.current()[0].steps(Note)] == steps


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("generic", ["--partition=gpu", "--partition=cpu", "--gres=gpu:1", "module load cuda", "--array=0-19%16"]),
        ("preemptible", ["--qos=preemptible", "--qos=normal", "--time=30", "--requeue"]),
        ("cpu-only", ["--mem-per-cpu=4096M", "--array=0-3%4"]),
        ("container", ["--gpus-per-node=1", "/project/uwfmil.sif python -u -m submitit"]),
    ],
)
def test_each_shipped_profile_makes_its_scripts(name, expected, cohort, encoder, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    profile = ("--slurm", "--dry-run", "--profile", ROOT / "slurm" / f"{name}.toml")
    shown = uwfmil("sweep", "--data", cohort, "--encoder", encoder, "--folds=2", "--seeds=10", *profile).out
    assert [text for text in expected if text not in shown] == []
    assert ("gpu" in shown.partition("#!")[2].replace(str(Path.cwd()), "")) == (name != "cpu-only")
    assert not Path("runs/sweep/state").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('account = "a\\nrm -r x"', "line break"),
        ('partiton = "a"', "did you mean partition"),
        ("[stages.heads]", "did you mean head"),
        ("[stages.head]\nminute = 3", "did you mean minutes"),
        ("[stages.head]\nminutes = 2", "no time before"),
        ('sbatch.job-name = "a"', "sets --job-name itself"),
        ('sbatch."a\\nb" = "a"', "cannot be"),
        ("partition = “gpu”", "straight quotes"),
    ],
)
def test_a_wrong_profile(text, message):
    Path("cluster.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_profile(None, STEPS)


@without_workers()
def test_a_local_sweep_waits_for_a_local_pretrain_run(shards, cohort, monkeypatch):
    monkeypatch.setattr("uwfmil.cluster.local.RECHECK_SECONDS", 0.5)
    recipe = ("--model=tiny", "--epochs=1", "--set=crops=1", "--device=cpu")
    training = spawn("pretrain", "--shards", shards, *recipe, "--out", "mae")
    wait_for(lambda: Path("mae/state/started").exists(), "pretraining to start")
    command = ("sweep", "--data", cohort, *CLASSES, *SMALL, "--encoder", "mae", "--seeds=1", "--folds=2", "--no-report")
    said = uwfmil(*command).err
    assert "still pretraining" in said
    assert "The pretraining set of mae has the file, patient or eye of 32" in said
    assert (training.wait(), len(predictions("runs/sweep")), status("runs/sweep")["failed"]) == (0, 32, 0)
    assert "already done" in uwfmil(*command).err
