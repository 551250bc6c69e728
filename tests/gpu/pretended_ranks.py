"""What a rank does first, and what it says when a capture fails. test_pretend_gpu.py runs these apart."""

from contextlib import contextmanager
from pathlib import Path

import pretend_cuda as pretend
import pytest
import torch
from pretended import SHORT, first_window, fresh_accelerator, stepper_for  # noqa: F401
from pretexts import tiny, tiny_pretext

from uwfmil.core.stop import Stop
from uwfmil.mil.fast_head import replay
from uwfmil.pretrain.ranks import Ranks
from uwfmil.workflows.trial import rank_checks
from uwfmil.workflows.trial.watch import Watch

pytestmark = pytest.mark.usefixtures("fresh_accelerator")


def test_a_rank_picks_its_gpu_before_any_kernel_runs(monkeypatch):
    class Picked(Exception):
        pass

    def set_device(index):
        raise Picked(index, seen.kernels.total())

    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pretend.pretend_cuda() as seen, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "set_device", set_device)
        seen.kernels.clear()
        with pytest.raises(Picked) as picked:
            Ranks(tiny(), "cuda", 4, Path())
    assert picked.value.args == (2, 0)


@contextmanager
def capturing_as_cuda_does(graph, **_):
    """A capture that has been broken cannot be ended, and torch lets that second error through."""
    try:
        with pretend.capturing(graph):
            yield
    except RuntimeError:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")  # noqa: B904


def waiting_for_the_gpu(work):
    def changed(*arguments):
        torch.cuda.synchronize()
        return work(*arguments)

    return changed


@pytest.mark.parametrize("what", ["pretraining", "head"])
def test_a_failed_capture_shows_its_first_error(what, monkeypatch, capsys):
    pretext = tiny_pretext(**SHORT)
    pretext.local_sums = waiting_for_the_gpu(pretext.local_sums)
    monkeypatch.setattr(replay, "run_one_by_one", waiting_for_the_gpu(replay.run_one_by_one))
    with pretend.pretend_cuda(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "graph", capturing_as_cuda_does)
        if what == "head":
            first_window()
        else:
            stepper_for(pretext)
    said = capsys.readouterr().err
    assert "not permitted when stream is capturing (synchronize" in said and "previous error" not in said


def test_doctors_checks_of_ranks_use_a_graph_and_tell_when_it_is_refused(monkeypatch):
    monkeypatch.setitem(rank_checks.MODELS, "cuda", rank_checks.MODELS["cpu"])
    monkeypatch.setitem(rank_checks.SUMMED_NUMBERS, "cuda", 100)
    monkeypatch.setattr(rank_checks, "METHODS_FROM_SCRATCH", ["mae"])
    monkeypatch.setenv("UWFMIL_CORES", "1")  # no loaders
    with pretend.pretend_cuda() as seen:
        checks = rank_checks.RankChecks("cuda", 1, Path(), Watch(Path(), 0, 100, Stop()))
        replays = seen.replays
        findings = list(checks.findings())
        assert seen.replays > replays
        monkeypatch.setattr("uwfmil.pretrain.loop.step.record_graph", lambda *_: None)
        refused = checks._graph("mae")
    assert [each.subject for each in findings if each.works] == ["Ranks", "All-reduce", "Steps", "Resume"], findings
    assert not refused.works and "its CUDA graph was refused on rank 0" in refused.text
