"""A new kind of thing is one class and one line, and names keep one meaning."""

import ast
from collections import Counter

import pytest
import torch
from bag_files import trainer, write_bags
from support import ROOT

from uwfmil.core.config import validated
from uwfmil.core.errors import InputError
from uwfmil.heads.head import Head
from uwfmil.heads.pooling.base import Pooling
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.heads.settings import HeadSettings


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


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "uwfmil").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
