"""The head's training, against the protocol written out plainly."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from bag_files import TRAIN, WIDTH, parameters, trainer, write_bags
from support import noise, pinned, target
from torch.nn import functional as F

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import Interrupted
from uwfmil.core.stop import Stop
from uwfmil.core.tensors import to_tensors
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.positions import sine_cosine
from uwfmil.heads.head import Head
from uwfmil.heads.settings import HeadSettings
from uwfmil.method import RECIPES
from uwfmil.mil import bags as holding
from uwfmil.mil import replay
from uwfmil.mil.fit import solve_ridge
from uwfmil.mil.learners import TuningLearner, apply_head, drop_tiles
from uwfmil.mil.objective import Objective
from uwfmil.mil.updates import autograd_step
from uwfmil.targets.one_class import class_weights

CPU = torch.device("cpu")


def test_the_position_embedding():
    expected = [
        math.sin(3),
        math.sin(0.03),
        math.cos(3),
        math.cos(0.03),
        math.sin(1),
        math.sin(0.01),
        math.cos(1),
        math.cos(0.01),
        0,
    ]
    assert sine_cosine(torch.tensor([3, 1]), 9).tolist() == pytest.approx(expected, abs=1e-6)


def plain_output(head, h):
    a = (
        torch.tanh(h @ head.attention.hidden.weight.T + head.attention.hidden.bias) @ head.attention.score.weight.T
    ).softmax(0)
    return head.classifier(head.norm((a * h).sum(dim=0)))


@pytest.mark.parametrize("task", ["binary", "graded"])
def test_an_epoch_equals_a_plain_loop_with_class_weights(task):
    files, problem = write_bags(task, ragged=True)
    ours = trainer(files, problem, epochs=1)
    head, labels = copy.deepcopy(ours.learner.head), problem.train.labels
    optimiser = torch.optim.Adam(head.parameters(), 1e-3)
    weights = len(labels) / (len(problem.target.classes) * np.bincount(labels))
    for step, row in enumerate(np.random.default_rng([0, 0]).permutation(TRAIN)):
        rng = np.random.default_rng([0, 0, 1 + step // 64]) if step % 64 == 0 else rng  # noqa: F821
        bag = to_tensors(ours.learner.bags.store.read(files[row])[0])
        draws = rng.random(len(bag["mean"]))
        output = plain_output(
            head, (bag["mean"] + sine_cosine(bag["places"], WIDTH))[(draws >= 0.3) | (draws == draws.max())]
        )
        label = torch.tensor(labels[row])
        loss = (
            F.binary_cross_entropy_with_logits(output[0], label.float())
            if task == "binary"
            else F.cross_entropy(output, label)
        )
        optimiser.zero_grad()
        (weights[labels[row]] * loss).backward()
        optimiser.step()
    ours.fit()
    torch.testing.assert_close(parameters(ours), [p.detach() for p in head.parameters()], atol=2e-4, rtol=0)


def test_class_weights_change_a_single_bags_gradient():
    labels = np.array([0] * 8 + [1, 2])
    assert class_weights(labels, 3) == pytest.approx([10 / 24, 10 / 3, 10 / 3])
    gradients = []
    for weighted in (True, False):
        objective, output = (
            Objective(HeadSettings(class_weights=weighted), target("graded", 3), labels, CPU),
            torch.zeros(1, 3, requires_grad=True),
        )
        gradients.append(torch.autograd.grad(objective.loss(output, *objective.of(np.array([1]))).sum(), output)[0])
    torch.testing.assert_close(gradients[0], gradients[1] * 10 / 3)


def test_dropout_drops_its_share_and_never_a_whole_bag():
    rng = np.random.default_rng(0)
    assert drop_tiles(np.ones((400, 25), bool), 0.3, rng).mean() == pytest.approx(0.7, abs=0.02)
    assert drop_tiles(np.array([[True, False]] * 200), 0.99, rng).tolist() == [[True, False]] * 200


@pytest.mark.parametrize(
    "changes",
    [{"pooling": name} for name in ("attention", "gated", "transformer", "mean", "max", "mean-max")]
    + [{"objective": "ordinal"}],
    ids=str,
)
def test_every_head_learns_and_ignores_padding(changes):
    files, problem = write_bags("graded", ragged=True)
    ours = trainer(files, problem, epochs=6, learning_rate=3e-3, position=0, **changes)
    assert max(line["val_score"] for line in ours.fit().about["history"]) > 0.6
    head, bags, rows = ours.learner.head, ours.learner.bags, np.arange(6)
    alone = [apply_head(head, [holding.padded(head, bags.read([row]))]).outputs[0] for row in rows]
    np.testing.assert_allclose(apply_head(head, bags.windows([rows])).outputs, alone, atol=1e-5)


@pytest.mark.parametrize("step", [3, 25, 100])
def test_thinned_bag_vectors_stay_in_step_across_windows(step):
    learner, rows = trainer(*write_bags("binary")).learner, np.arange(170)
    every, thinned = (apply_head(learner.head, learner.windows(rows), step=each) for each in (1, step))
    np.testing.assert_array_equal(thinned.vectors, every.vectors[::step])
    np.testing.assert_array_equal(thinned.outputs, every.outputs)


@pytest.mark.parametrize("task", ["binary", "graded", "multiclass"])
def test_ridge_learns_each_kind_of_task(task):
    files, problem = write_bags(task)
    learner = trainer(files, problem, hold=False, **RECIPES["strong"]["head"]).learner
    held_back = problem.val
    problem = problem._replace(val=type(held_back)(held_back.rows[:0], held_back.labels[:0]))
    decision = solve_ridge(learner.head, learner.bags, problem, np.arange(len(files))).decision
    outputs = apply_head(learner.head, learner.windows(held_back.rows)).outputs
    assert (decision.predicted(outputs) == held_back.labels).mean() > 0.75


def test_it_stops_after_its_patience_and_keeps_the_best_epoch():
    files, problem = write_bags("binary")
    long = trainer(files, problem, epochs=100, patience=3)
    about = long.fit().about
    scores = [line["val_score"] for line in about["history"]]
    assert (about["best_epoch"], len(scores)) == (np.argmax(scores) + 1, np.argmax(scores) + 4)
    short = trainer(files, problem, epochs=about["best_epoch"])
    short.fit()
    torch.testing.assert_close(parameters(long), parameters(short), atol=0, rtol=0)


def test_resumed_and_streamed_runs_are_identical_to_a_plain_one(monkeypatch):
    files, problem = write_bags("graded")
    whole = trainer(files, problem)
    history = whole.fit().about["history"]
    monkeypatch.setattr(holding, "CPU_BUDGET", 1000)
    for _ in range(5):  # each gets through one window
        with pytest.raises(Interrupted):
            trainer(files, problem, Stop({15})).fit()
    resumed = trainer(files, problem)
    assert resumed.learner.bags.held is None
    assert resumed.fit().about["history"] == history
    torch.testing.assert_close(parameters(resumed), parameters(whole), atol=0, rtol=0)


@pytest.mark.parametrize("sound", [True, False])
def test_a_replayed_graph_is_used_only_if_it_reproduces_the_plain_step(monkeypatch, capsys, sound):
    """With the recording itself left out, the GPU's masked, fixed-shape path runs on a CPU."""
    files, problem = write_bags("graded", ragged=True)
    expected, ours = trainer(files, problem), trainer(files, problem)
    monkeypatch.setattr(replay, "capture", lambda work: work if sound else lambda: work() + 1)
    learner = ours.learner
    learner.replayer = replay.Replayer(
        learner.step, autograd_step(learner.head, learner.objective, *learner.optimisers), learner.optimisers[0].state()
    )
    expected.fit(), ours.fit()
    assert (learner.replayer.trusted, "did not reproduce" in capsys.readouterr().err) == (sound, not sound)
    torch.testing.assert_close(parameters(ours), parameters(expected), atol=5e-4, rtol=0)


def test_fine_tuning_equals_plain_end_to_end_training(encoder):
    arrays, about = read_arrays(Path(encoder, "encoder.safetensors"), kind="encoder")
    vit = timm.create_model(about["architecture"], **about["arguments"]).eval().requires_grad_(False)
    vit.load_state_dict(to_tensors(arrays))
    tiles, places, labels = (
        torch.from_numpy(noise(6, 3, 1, 224, 224)),
        np.array([[0, 0], [1, 0], [0, 1]]),
        np.arange(6) % 2,
    )
    how = HeadSettings(dropout=0)
    head, objective = Head(how, 96, 1), Objective(how, target("binary", 2), labels, CPU)
    plain = copy.deepcopy(head)
    groups = [{"params": plain.parameters()}, {"params": vit.blocks[-2:].requires_grad_(True).parameters(), "lr": 5e-5}]
    optimiser = torch.optim.Adam(groups, 1e-3)
    for bag, label in zip(tiles, labels, strict=True):
        h = vit.forward_features(bag / 127.5 - 1)[:, 1:].mean(dim=1) + sine_cosine(torch.from_numpy(places), 96)
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(plain_output(plain, h)[0], torch.tensor(float(label))).backward()
        optimiser.step()

    frozen = Encoder(pinned(str(encoder)), CPU, "fp32", "paper", blocks=2)
    tail = frozen.tail("mean")
    learner = TuningLearner(
        head, tail, lambda rows: ((frozen(tiles[row])["tokens"], places) for row in rows), objective, 5e-5
    )
    learner.train(np.arange(6), labels, np.random.default_rng(0))
    with torch.no_grad():
        expected = vit.forward_features(tiles[0] / 127.5 - 1)[:, 1:].mean(dim=1)
        before, after = (blocks(frozen(tiles[0])["tokens"]) for blocks in (frozen.tail("mean"), tail))
    assert (after - expected).abs().max() < 0.01 * (before - expected).abs().max()
    torch.testing.assert_close(head.classifier.weight, plain.classifier.weight, atol=1e-4, rtol=0)
    assert all((value.numpy() == arrays[name]).all() for name, value in frozen.network.module.state_dict().items())
    assert torch.equal(tail.norm.weight, vit.norm.weight)
