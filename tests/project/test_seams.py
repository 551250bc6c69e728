"""A new kind of thing is one class and one line, and names keep one meaning."""

import ast
from collections import Counter

import numpy as np
import pytest
import torch
from bag_files import trainer, write_bags
from in_process import without_workers
from support import ROOT, SMALL, uwfmil

from uwfmil import load_model, load_results
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.config import validated
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.heads.head import Head
from uwfmil.heads.pooling.base import Pooling
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.heads.settings import HeadSettings
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss
from uwfmil.targets.registry import TARGETS
from uwfmil.targets.regression import Unscaling


class Lowest(Pooling):
    name, phrase = "min", "pooled by their minimum"

    def pool(self, head, x, keep):
        return x.masked_fill(~keep[..., None], torch.inf).amin(dim=1), None


def test_a_pooling_is_refused_until_it_is_registered_and_then_trains(monkeypatch):
    with pytest.raises(InputError, match="there is no 'min'"):
        validated(HeadSettings, {"pooling": "min"}, "Settings")
    monkeypatch.setitem(POOLINGS, "min", Lowest())
    ours = trainer(*write_bags("binary"), pooling="min", epochs=1)
    assert len(ours.fit().about["history"]) == 1
    x = torch.randn(1, 3, 24)
    assert torch.equal(ours.model.head(x, torch.tensor([[True, True, False]])).vectors, x[:, :2].amin(dim=1))


@pytest.mark.parametrize(
    ("name", "expected"), [("mean", [2, 1]), ("global", [2, 1]), ("max", [3, 4]), ("mean-max", [2, 1, 3, 4])]
)
def test_each_fixed_pooling(name, expected):
    x, keep = torch.tensor([[[1.0, 4], [3, -2], [9, 9]]]), torch.tensor([[True, True, False]])
    assert Head(HeadSettings(pooling=name), 2, 1)(x, keep).vectors.tolist() == [expected]


class AbsoluteError(Loss):
    gives_logits = False

    def __call__(self, outputs, wanted, weights):
        return (weights * (outputs - wanted).abs()).sum(dim=-1)


class Count(Target):
    """A kind that shares no code with the others, and has its own loss and its own metric."""

    task, label_is_number = "count", True
    metrics = error_metrics = ("miss",)

    @classmethod
    def of(cls, cells):
        return cls([])

    def parse(self, text):
        return int(text)

    def cell(self, label):
        return float(label)

    def describe(self, labels):
        return f"counts up to {max(labels)}"

    def groups(self, labels):
        return ["few", "many"], (np.array(labels) > 1).astype(int)

    def loss(self, *, ordinal=False):
        return AbsoluteError(1, lambda labels: labels[:, None], "absolute error")

    def decide(self, outputs, labels, loss, calibrate):
        return Unscaling(0, 1)

    def stored_rule(self, stored):
        return Unscaling(**stored)

    def ensemble_label(self, decisions, outputs):
        return float(np.mean(outputs))

    def scores(self, scored, weights):
        return {"miss": weights @ np.abs(scored.predicted - scored.truth) / weights.sum(axis=1)}


def test_a_target_is_one_class_and_one_line_from_a_table_to_the_report_and_predict(
    own_cohort, encoder, monkeypatch, without_rendering
):
    monkeypatch.setitem(TARGETS, "count", Count)
    rows = [{**row, "label": GRADES.index(row["label"])} for row in read_csv(own_cohort)]
    write_csv(own_cohort, list(rows[0]), rows)
    study = ("--task=count", "--encoder", encoder, "--folds=2", "--seeds=1", "--set=variants.strong.recipe=strong")
    with without_workers():
        uwfmil("sweep", "--data", own_cohort, *study, *SMALL)
    results = load_results("runs/sweep")
    assert len(results.runs) == 4
    for _, run in results.runs.iterrows():
        tested = results.predictions.query("variant == @run.variant and fold == @run.fold").set_index("image")
        assert run.miss == pytest.approx((tested.label.astype(float) - tested.predicted.astype(float)).abs().mean())
        again = load_model(results.folder / run.model).predict(own_cohort).set_index("image")
        np.testing.assert_allclose(again.predicted[tested.index], tested.predicted.astype(float), atol=1e-2)
    page = (results.folder / "report.html").read_text()
    assert "absolute error" in page and "lowest" in page


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "uwfmil").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
