"""Every number in a setting has a limit."""

from pathlib import Path

import pytest
from support import ROOT, uwfmil

from uwfmil.cluster.profile import Profile
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.settings import Sharding
from uwfmil.workflows.sweep.settings import Study


def numbers(schema, name=""):
    if isinstance(schema, dict):
        if schema.get("type") in ("integer", "number"):
            yield name, schema.get("maximum", schema.get("exclusiveMaximum"))
        for key, value in schema.items():
            if key == "properties":
                yield from (found for field, own in value.items() for found in numbers(own, field))
            else:
                yield from numbers(value, name)
    elif isinstance(schema, list):
        yield from (found for value in schema for found in numbers(value, name))


@pytest.mark.parametrize("model", [Study, Profile, Pretraining, Sharding])
def test_each_is_bounded_and_its_limit_is_stated(model):
    found, stated = dict(numbers(model.model_json_schema())), (ROOT / "docs/limits.md").read_text()
    assert len(found) > 3 and [name for name, most in found.items() if most is None] == []
    assert [name for name, most in found.items() if most > 1 and f"{name}`" not in stated] == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--seeds=10000000000"],
        ["--workers=99999"],
        ["--set=images.size=8192", "--set=tiles.size=32"],
        [
            "--seeds=1000",
            f"--set=sweep.label_fractions={[n / 20 for n in range(1, 21)]}",
            "--folds=3",
            "--set=grid.head.epochs=[1,2,3]",
        ],
    ],
)
def test_a_quick_refusal(cohort, encoder, flags):
    assert "over the limit of" in uwfmil("sweep", "--data", cohort, "--encoder", encoder, *flags, expect=2).err
    assert not Path("runs/sweep/state").exists()
