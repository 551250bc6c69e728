"""The model and its trainer, against the protocol written out plainly."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from bag_files import TRAIN, WIDTH, parameters, ridge_on_unseen, trainer, tuning_trainer, write_bags
from support import noise, pinned
from torch.nn import functional as F

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import Interrupted
from uwfmil.core.stop import Stop
from uwfmil.core.tensors import to_tensors
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.positions import sine_cosine
from uwfmil.mil.examples import Bag, CachedFeatures, drop_tiles
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.trainer import Trainer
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
@pytest.mark.parametrize(("kind", "batch_size"), [(Trainer, 1), (Trainer, 5), (FastHeadTrainer, 1)])
def test_an_epoch_equals_a_plain_loop_with_class_weights(task, kind, batch_size):
    bags, problem = write_bags(task, ragged=True)
    ours = trainer(bags, problem, kind=kind, epochs=1, batch_size=batch_size)
    head, labels = copy.deepcopy(ours.model.head), problem.train.labels
    optimiser = torch.optim.Adam(head.parameters(), 1e-3)
    weights = len(labels) / (len(problem.target.classes) * np.bincount(labels))
    window = {1: 64, 5: 65}[batch_size]
    for step, row in enumerate(np.random.default_rng([0, 0]).permutation(TRAIN)):
        if step % window == 0:
            rng = np.random.default_rng([0, 0, 1 + step // window])
        bag = to_tensors(bags.store.read(bags.hashes[row][0])[0])
        draws = rng.random(len(bag["mean"]))
        kept = (draws >= 0.3) | (draws == draws.max())
        output = plain_output(head, (bag["mean"] + sine_cosine(bag["places"], WIDTH))[kept])
        label = torch.tensor(labels[row])
        if task == "binary":
            loss = F.binary_cross_entropy_with_logits(output[0], label.float())
        else:
            loss = F.cross_entropy(output, label)
        (weights[labels[row]] * loss / batch_size).backward()
        if (step + 1) % batch_size == 0:
            optimiser.step()
            optimiser.zero_grad()
    ours.fit()
    torch.testing.assert_close(parameters(ours), [p.detach() for p in head.parameters()], atol=2e-4, rtol=0)


def test_class_weights_change_a_single_bags_gradient():
    labels = np.array([0] * 8 + [1, 2])
    assert class_weights(labels, 3) == pytest.approx([10 / 24, 10 / 3, 10 / 3])
    bags, problem = write_bags("graded")
    problem = problem._replace(train=problem.train._replace(rows=np.arange(10), labels=labels))
    gradients = []
    for weighted in (True, False):
        ours, output = trainer(bags, problem, class_weights=weighted), torch.zeros(1, 3, requires_grad=True)
        gradients.append(torch.autograd.grad(ours.loss(output, *ours.loss_inputs(np.array([1]))).sum(), output)[0])
    torch.testing.assert_close(gradients[0], gradients[1] * 10 / 3)


def test_dropout_drops_its_share_and_never_a_whole_bag():
    rng, numbers = np.random.default_rng(0), np.arange(10_000)
    kept = drop_tiles(Bag(torch.from_numpy(numbers), numbers), 0.3, rng)
    assert len(kept.tiles) == pytest.approx(7000, abs=200)
    assert kept.tiles.tolist() == kept.positions.tolist()
    assert {len(drop_tiles(Bag(torch.zeros(1), numbers[:1]), 0.99, rng).tiles) for _ in range(200)} == {1}


def test_an_example_with_two_images_is_one_bag_of_the_tiles_of_both():
    bags, problem = write_bags("binary", ragged=True)
    left, right, alone = bags.read([0, 1, 2])
    eyes = CachedFeatures([bags.hashes[0] + bags.hashes[1], bags.hashes[2]], bags.store, "mean")
    model = trainer(bags, problem, pooling="max", position=0).model
    assert [len(bag.positions) for bag in eyes.read([0, 1])] == [len(left.tiles) + len(right.tiles), len(alone.tiles)]
    expected = [model.vectors([left, right]).max(axis=0), model.vectors([alone])[0]]
    np.testing.assert_array_equal(model.vectors(eyes.read([0, 1])), expected)


@pytest.mark.parametrize(
    "changes",
    [{"pooling": name} for name in ("attention", "gated", "transformer", "mean", "max", "mean-max")]
    + [{"objective": "ordinal"}],
    ids=str,
)
def test_every_head_learns_and_ignores_padding(changes):
    bags, problem = write_bags("graded", ragged=True)
    ours = trainer(bags, problem, epochs=6, learning_rate=3e-3, position=0, **changes)
    assert max(line["val_score"] for line in ours.fit().about["history"]) > 0.6
    alone = [ours.model.predict(bags.read([row])).outputs[0] for row in range(6)]
    np.testing.assert_allclose(ours.model.predict(bags.read(range(6))).outputs, alone, atol=1e-5)


@pytest.mark.parametrize("step", [3, 25, 100])
def test_thinned_bag_vectors_stay_in_step_across_batches(step):
    ours = trainer(*write_bags("binary"))
    every, thinned = (ours.model.predict(ours.bags.read(range(170)), each) for each in (1, step))
    np.testing.assert_array_equal(thinned.vectors, every.vectors[::step])
    np.testing.assert_array_equal(thinned.outputs, every.outputs)


@pytest.mark.parametrize("task", ["binary", "graded", "multiclass"])
def test_ridge_learns_each_kind_of_task(task):
    scored = ridge_on_unseen(*write_bags(task))
    assert (scored.predicted == scored.truth).mean() > 0.75


def test_it_stops_after_its_patience_and_keeps_the_best_epoch():
    bags, problem = write_bags("binary")
    long = trainer(bags, problem, epochs=100, patience=3)
    about = long.fit().about
    scores = [line["val_score"] for line in about["history"]]
    assert (about["best_epoch"], len(scores)) == (np.argmax(scores) + 1, np.argmax(scores) + 4)
    short = trainer(bags, problem, epochs=about["best_epoch"])
    short.fit()
    torch.testing.assert_close(parameters(long), parameters(short), atol=0, rtol=0)


def test_a_resumed_run_is_identical_to_a_whole_one():
    bags, problem = write_bags("graded")
    whole = trainer(bags, problem, kind=Trainer, batch_size=4)
    history = whole.fit().about["history"]
    for _ in range(5):  # each gets through one window
        with pytest.raises(Interrupted):
            trainer(bags, problem, Stop({15}), kind=Trainer, batch_size=4).fit()
    resumed = trainer(bags, problem, kind=Trainer, batch_size=4)
    resumed.restore()
    assert (resumed.progress.epoch, resumed.progress.window) == (1, 2)
    assert resumed.fit().about["history"] == history
    torch.testing.assert_close(parameters(resumed), parameters(whole), atol=0, rtol=0)


def test_a_launchers_variables_change_nothing(monkeypatch):
    bags, problem = write_bags("binary")
    expected = trainer(bags, problem, kind=Trainer, epochs=1, batch_size=8)
    expected.fit()
    launched = {"WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0", "ACCELERATE_MIXED_PRECISION": "bf16"}
    for name, value in (launched | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "3"}).items():
        monkeypatch.setenv(name, value)
    ours = trainer(bags, problem, kind=Trainer, epochs=1, batch_size=8)
    ours.fit()
    torch.testing.assert_close(parameters(ours), parameters(expected), atol=0, rtol=0)


def test_fine_tuning_equals_plain_end_to_end_training(encoder):
    arrays, about = read_arrays(Path(encoder, "encoder.safetensors"), kind="encoder")
    vit = timm.create_model(about["architecture"], **about["arguments"]).eval().requires_grad_(False)
    vit.load_state_dict(to_tensors(arrays))
    tiles = torch.from_numpy(noise(6, 3, 1, 224, 224))
    positions = np.array([[0, 0], [1, 0], [0, 1]])
    frozen = Encoder(pinned(str(encoder)), CPU, "fp32", "paper", blocks=2)
    ours = tuning_trainer(frozen, [(frozen(bag)["tokens"], positions) for bag in tiles], 5e-5, dropout=0)
    rows, labels = ours.problem.train

    plain = copy.deepcopy(ours.model.head)
    groups = [{"params": plain.parameters()}, {"params": vit.blocks[-2:].requires_grad_(True).parameters(), "lr": 5e-5}]
    optimiser = torch.optim.Adam(groups, 1e-3)
    for bag, label in zip(tiles, labels, strict=True):
        h = vit.forward_features(bag / 127.5 - 1)[:, 1:].mean(dim=1) + sine_cosine(torch.from_numpy(positions), 96)
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(plain_output(plain, h)[0], torch.tensor(float(label))).backward()
        optimiser.step()

    ours.train_window(rows, labels, np.random.default_rng(0))
    tail = ours.model.tail
    with torch.no_grad():
        expected = vit.forward_features(tiles[0] / 127.5 - 1)[:, 1:].mean(dim=1)
        before, after = (blocks(frozen(tiles[0])["tokens"]) for blocks in (frozen.tail("mean"), tail))
    assert (after - expected).abs().max() < 0.01 * (before - expected).abs().max()
    torch.testing.assert_close(ours.model.head.classifier.weight, plain.classifier.weight, atol=1e-4, rtol=0)
    assert all((value.numpy() == arrays[name]).all() for name, value in frozen.network.module.state_dict().items())
    assert torch.equal(tail.norm.weight, vit.norm.weight)
