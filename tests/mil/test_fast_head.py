"""The fast head, against the plain trainer."""

import pytest
import torch
from bag_files import parameters, trainer, write_bags

from uwfmil.core.errors import Interrupted
from uwfmil.core.stop import Stop
from uwfmil.mil.fast_head import held, replay
from uwfmil.mil.fast_head.steps import autograd_step
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.trainer import Trainer


@pytest.mark.parametrize("changes", [{}, {"objective": "ordinal"}, {"pooling": "gated"}, {"pooling": "max"}], ids=str)
def test_it_takes_the_plain_trainers_steps(changes):
    bags, problem = write_bags("graded", ragged=True)
    fast, plain = (trainer(bags, problem, kind=kind, epochs=1, **changes) for kind in (FastHeadTrainer, Trainer))
    assert fast.fit().about["history"][0] == pytest.approx(plain.fit().about["history"][0], rel=1e-4)
    torch.testing.assert_close(parameters(fast), parameters(plain), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("first", "second"), [(FastHeadTrainer, Trainer), (Trainer, FastHeadTrainer)])
def test_each_trainer_resumes_the_others_checkpoint(first, second):
    bags, problem = write_bags("binary")
    whole = trainer(bags, problem, epochs=1)
    whole.fit()
    with pytest.raises(Interrupted):
        trainer(bags, problem, Stop({15}), kind=first, epochs=1).fit()
    resumed = trainer(bags, problem, kind=second, epochs=1)
    for parameter in resumed.parameters:  # so that only the checkpoint can give the right start
        parameter.data.zero_()
    resumed.fit()
    torch.testing.assert_close(parameters(resumed), parameters(whole), atol=2e-4, rtol=0)


def test_resumed_and_streamed_runs_are_identical_to_a_held_one(monkeypatch):
    bags, problem = write_bags("graded")
    whole = trainer(bags, problem)
    history = whole.fit().about["history"]
    monkeypatch.setattr(held, "CPU_BUDGET", 1000)
    for _ in range(5):  # each gets through one window
        with pytest.raises(Interrupted):
            trainer(bags, problem, Stop({15})).fit()
    resumed = trainer(bags, problem)
    assert whole.held.x is not None and resumed.held.x is None
    assert resumed.fit().about["history"] == history
    torch.testing.assert_close(parameters(resumed), parameters(whole), atol=0, rtol=0)


@pytest.mark.parametrize("sound", [True, False])
def test_a_replayed_graph_is_used_only_if_it_reproduces_the_plain_step(monkeypatch, capsys, sound):
    """With the recording itself left out, the GPU's masked, fixed-shape path runs on a CPU."""
    bags, problem = write_bags("graded", ragged=True)
    expected, ours = trainer(bags, problem), trainer(bags, problem)
    monkeypatch.setattr(replay, "capture", lambda work: work if sound else lambda: work() + 1)
    checked_against = autograd_step(ours.model.head, ours.loss, ours.optimiser)
    ours.replayer = replay.Replayer(ours.step, checked_against, ours.optimiser.buffers())
    expected.fit(), ours.fit()
    assert (ours.replayer.trusted, "did not reproduce" in capsys.readouterr().err) == (sound, not sound)
    torch.testing.assert_close(parameters(ours), parameters(expected), atol=5e-4, rtol=0)
