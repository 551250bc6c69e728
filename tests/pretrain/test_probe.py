"""Knowing early: the probe, the effective rank, collapse, and what is said at the end."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from pretexts import (
    CPU,
    in_this_process,  # noqa: F401
    metrics,
    progress,
    tiny,
    trainer_for,
)
from sklearn.metrics import roc_auc_score
from support import CLASSES, SMALL, InputError, noise, pinned, uwfmil

from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.sources.pretrained import is_mae_from_scratch
from uwfmil.encoders.sources.registry import source_of
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.probe.images import Probed, ProbeSet, probe_behind, probe_notes, record_probed
from uwfmil.pretrain.probe.score import RESAMPLES, EncoderScore, Prober, effective_rank, ridge_scores
from uwfmil.pretrain.verdicts import describe_run
from uwfmil.stats.ridge import fit_ridge
from uwfmil.workflows.pretrain.probing import choose_probe

CANVAS = Images(size=320)


def chosen(table, max_images=1000):
    return choose_probe(Dataset(source=str(table), classes=list(GRADES)), max_images, CANVAS)


@pytest.fixture(scope="module")
def probe(cohort):
    return chosen(cohort, max_images=16)[0]


def test_the_effective_rank_is_the_entropy_of_the_singular_values():
    features = np.random.default_rng(0).normal(size=(50, 8)) * np.arange(1, 9)
    shares = (values := np.linalg.svd(features, compute_uv=False)) / values.sum()
    assert effective_rank(features.T @ features) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))
    assert [effective_rank(np.eye(5)), effective_rank(np.ones((5, 5)))] == pytest.approx([5, 1], abs=1e-5)


def test_the_score_is_that_of_held_out_patients():
    """Each patient's two images are alike, so a head that had seen one of them would know the other."""
    rng, groups = np.random.default_rng(0), np.arange(80) // 2
    labels, vectors = groups % 2, rng.normal(size=(40, 200))[groups]
    lists = {"paths": [], "hashes": [], "labels": labels.tolist(), "groups": groups.tolist()}
    images = ProbeSet(task="binary", classes=["no", "yes"], **lists)
    assert ridge_scores(images, vectors)[0] < 0.7
    vectors[:, :10] += labels[:, None]
    held_out = fit_ridge(lambda rows: vectors[rows], labels[:, None].astype(float), groups).held_out
    assert 0.6 < ridge_scores(images, vectors)[0] == pytest.approx(roc_auc_score(labels, held_out[:, 0]))


def with_test_split(table):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    with table.open("w") as file:
        writer = csv.DictWriter(file, [*rows[0], "split"])
        writer.writeheader()
        writer.writerows(row | {"split": "test" if number < 7 else "train"} for number, row in enumerate(rows))
    return [str(table.parent / row["image"]) for row in rows]


def test_it_reads_no_test_image_and_none_of_their_patients(own_cohort, monkeypatch):
    paths, opened, original = with_test_split(own_cohort), set(), Path.open
    Path(paths[6]).unlink()
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.add(str(path)) or original(path, *a, **k))
    assert chosen(own_cohort)[0].paths == sorted(paths[8:])  # the eighth is the other eye of the seventh
    assert opened & set(paths) == set(paths[8:])


def test_a_large_set_is_cut_down_by_patient_and_a_study_can_name_it(cohort):
    few, probed = chosen(cohort, max_images=16)
    assert len(few.paths) == 2 * len(set(probed.patients)) == 16
    assert set(few.labels) == {0, 1, 2, 3}
    Path("study.toml").write_text(f'[datasets.clinic]\nsource = "{cohort}"\nclasses = {list(GRADES)}')
    assert choose_probe(Dataset(source="study.toml"), 16, CANVAS)[0] == few


def test_a_set_that_cannot_be_scored_is_refused(own_cohort):
    rows = [f"{path},{number / 7}" for number, path in enumerate(own_cohort.parent.glob("images/*"))]
    Path("ages.csv").write_text("\n".join(["image,label", *rows]))
    with pytest.raises(InputError, match="this is a regression task"):
        choose_probe(Dataset(source="ages.csv", task="regression"), 16, CANVAS)
    own_cohort.write_text("\n".join(own_cohort.read_text().splitlines()[:5]))
    with pytest.raises(InputError, match="two classes with 2 or more patients"):
        chosen(own_cohort)


def test_a_sweep_is_told_of_the_test_images_that_the_probe_saw(cohort):
    everyone, (_, seen) = chosen(cohort)[1], chosen(cohort, max_images=16)
    assert probe_notes("mine", Path("run"), everyone, range(32)) == []
    assert probe_behind(Path("run")) is None
    record_probed(Path("run"), [everyone])
    earlier = probe_behind(Path("run"))
    record_probed(Path("run"), [seen])
    assert probe_behind(Path("run")) != earlier
    assert "of 16 test images" in probe_notes("mine", Path("run"), everyone, range(32))[0]
    unseen = [row for row, sha256 in enumerate(everyone.hashes) if sha256 not in seen.hashes]
    assert probe_notes("mine", Path("run"), everyone, unseen) == []
    copies = Probed(["other bytes"] * 32, [""] * 32, everyone.signatures)
    assert "of 16 test images" in probe_notes("mine", Path("run"), copies, range(32))[0]


def scripted(monkeypatch, scores, ranks=None):
    readings = iter(zip(ranks or [50] * len(scores), scores, strict=True))

    def read(*_):
        rank, score = next(readings)
        return EncoderScore(rank, score + np.r_[0, np.random.default_rng(int(100 * score)).normal(0, 0.02, RESAMPLES)])

    monkeypatch.setattr(Prober, "score", read)


def weights_of(path):
    return np.concatenate([array.ravel() for array in read_arrays(Path(path), kind="encoder")[0].values()])


@pytest.mark.parametrize(
    ("scores", "best", "said"),
    [
        (
            [0.5, 0.6, 0.8, 0.7, 0.7, 0.6],
            2,
            "0.500 at the start, 0.600 at the end, and 0.800 at its best, a gain of 0.300",
        ),
        ([0.5, 0.51, 0.4, 0.4, 0.4, 0.4], 1, "has not been shown to beat its start"),
        (
            [0.5, 0.4, 0.4, 0.4, 0.4, 0.5],
            0,
            "0.500 at the start, 0.500 at the end. This run is no better than its start",
        ),
    ],
)
def test_the_best_epoch_is_exported_and_the_last_message_is_honest(shards, probe, monkeypatch, scores, best, said):
    scripted(monkeypatch, scores)
    settings = tiny(epochs=6, warmup_epochs=0, patience=2, crops=1, learning_rate=1e-3)
    summary = trainer_for(shards, settings, probe=probe).run()
    assert said in describe_run(summary)
    assert ("confirm the gain" in describe_run(summary)) == (best == 2)
    assert [(line["epoch"], line["probe"]) for line in metrics("out")] == list(enumerate(scores))
    exported = weights_of("out/encoder.safetensors")
    same = [np.array_equal(exported, weights_of(path)) for path in sorted(Path("out/epochs").iterdir())]
    assert same == [epoch == best for epoch in range(best + 1)]


@pytest.mark.parametrize(
    ("scores", "pooling"),
    [([0.5, 0.4, 0.6, 0.7], "cls"), ([0.5, 0.8, 0.6, 0.4], "cls"), ([0.5, 0.6, 0.7, 0.7], "mean")],
)
def test_both_poolings_are_probed_and_the_best_epochs_better_one_is_exported(
    shards, probe, monkeypatch, scores, pooling
):
    """The scores are those of the mean and the CLS token at the start, and then after the one epoch."""
    readings, seen = iter(scores), []

    def read(_, vectors):
        seen.append(vectors)
        return np.full(1 + RESAMPLES, next(readings))

    monkeypatch.setattr("uwfmil.pretrain.probe.score.ridge_scores", read)
    summary = trainer_for(shards, tiny(epochs=1, crops=1), probe=probe).run()
    assert not np.allclose(seen[0], seen[1])
    assert [line[f"probe_{name}"] for line in metrics("out") for name in ("mean", "cls")] == scores
    assert summary["probe"]["start"] == max(scores[:2]) and summary["probe"]["best"] == max(scores)
    for name in ("out", "out/best.safetensors"):
        assert Encoder(pinned(name), CPU, "fp32", "paper").pooling == pooling


def test_the_best_so_far_stays_what_a_sweep_pinned_while_the_run_goes_on(shards, probe, monkeypatch):
    scripted(monkeypatch, [0.5, 0.6, 0.7])
    trainer = trainer_for(shards, tiny(epochs=2, crops=1, learning_rate=1e-3), probe=probe)
    Path("out").mkdir(), Path("out/run.json").write_text('{"format": "state"}')
    trainer.score_the_start(), trainer.train_epoch(), trainer.end_epoch()
    early = pinned("out/best.safetensors")
    trainer.run()
    assert pinned(early.path).sha256 == early.sha256 != pinned("out/best.safetensors").sha256
    assert pinned("out/best.safetensors").sha256 == pinned("out").sha256
    assert source_of(early).run_folder(early) == Path("out").resolve()


def test_a_fall_in_rank_stops_the_run_for_good_unless_the_probe_improves(shards, probe, encoder, monkeypatch):
    scripted(monkeypatch, [0.5, 0.6, 0.55], ranks=[50, 10, 9])
    for _ in range(2):
        with pytest.raises(WorkError, match=r"collapsed in epoch 2.*from 50\.0 to 9\.0.*epoch 1, is kept.*lower"):
            trainer_for(shards, tiny(init="a", crops=1), start=pinned(str(encoder)), probe=probe).run()
    assert np.array_equal(weights_of("out/encoder.safetensors"), weights_of("out/epochs/epoch-001.safetensors"))


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_real_collapse_is_found_with_no_probe_and_the_start_is_kept(shards, encoder, method):
    start, tiles = pinned(str(encoder)), torch.from_numpy(noise(2, 1, 224, 224))
    trainer = trainer_for(shards, tiny(init="a", crops=1, method=method), start=start)
    trainer.score_the_start()
    for vit in (trainer.pretext.encoder, trainer.pretext.exported):
        vit.norm.weight.data.zero_(), vit.norm.bias.data.fill_(1)
    with pytest.raises(WorkError, match=r"collapsed in epoch 1.*the start, is kept"):
        trainer.run()
    torch.testing.assert_close(*(Encoder(each, CPU, "fp32", "paper")(tiles) for each in (pinned("out"), start)))


def test_a_stop_during_the_probe_is_saved_and_changes_nothing(shards, probe, monkeypatch):
    settings, read = tiny(epochs=1, crops=1), Prober.score
    stopped = trainer_for(shards, settings, stop=(stop := Stop()), probe=probe)
    stopped.score_the_start(), stopped.train_epoch()
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Prober, "score", lambda *arguments: stop.request() or read(*arguments))
        stopped.end_epoch()
    assert progress() == (0, 1)
    assert trainer_for(shards, settings, probe=probe).run() == trainer_for(shards, settings, "whole", probe=probe).run()


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_from_the_command_line_to_a_sweep_and_a_second_run(shards, cohort, encoder, monkeypatch):
    command = ("pretrain", "--shards", shards, "--model=tiny", "--epochs=1", "--set=crops=1", "--device=cpu")
    probing = ("--probe", cohort, *CLASSES)
    ran = uwfmil(*command, *probing, "--init", encoder, "--out", "one")
    start, end = metrics("one")
    assert f"Probe QWK on 32 images: {start['probe']:.3f} at the start, {end['probe']:.3f} at the end" in ran.out
    assert start["probe"] > 0.5 and 1 < start["effective_rank"] < 96
    assert f"probe {end['probe']:.3f}" in uwfmil("status", "one").out
    assert "(the probe's images)" in uwfmil(*command, "--init", encoder, "--out", "one", expect=2).err
    with monkeypatch.context() as patch:  # as if repeats were now found in another way
        patch.setattr("uwfmil.workflows.pretrain.probing._groups", lambda images: list(range(len(images.hashes))))
        assert "already done" in uwfmil(*command, *probing, "--init", encoder, "--out", "one").err
    shared = [path for path in Path("one").rglob("*") if path.is_file() and path.parts[1] not in ("private", "state")]
    assert not any(b"synthetic" in path.read_bytes() for path in shared)
    uwfmil(*command, "--init", "one", "--out", "two")
    assert len(Probed.read(Path("two")).hashes) == 32
    sweep = ("sweep", "--data", cohort, *CLASSES, *SMALL, "--seeds=1", "--folds=2", "--no-report", "--workers=1")
    said = uwfmil(*sweep, "--encoder", "one/best.safetensors").err
    assert "The pretraining set of one/best" in said
    assert "The probe that chose one/best.safetensors saw the file, patient or eye of 32 test images" in said
    assert [is_mae_from_scratch(pinned(str(run))) for run in (encoder, "one")] == [True, False]
