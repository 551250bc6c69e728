"""Changing any one setting changes the key of each task that depends on it. These tests plan, and run nothing."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, get_args

import pytest
from pydantic import TypeAdapter, ValidationError
from support import uwfmil

from uwfmil.cluster.ledger import Ledger
from uwfmil.cohort.settings import Dataset
from uwfmil.core.files import write_json
from uwfmil.core.keys import hash_file
from uwfmil.encoders.settings import Encoding, OwnEncoder
from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import feature_store
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.heads.solvers import SOLVERS
from uwfmil.method import Method
from uwfmil.report.settings import Clinical, Report
from uwfmil.targets.registry import TARGETS
from uwfmil.workflows.sweep import definition, planned_encoder, start
from uwfmil.workflows.sweep.definition import resolve_study
from uwfmil.workflows.sweep.plan import SweepPlanner
from uwfmil.workflows.sweep.preflight import count_runs, read_cohorts
from uwfmil.workflows.sweep.stamps import ImageStamps

STAGES = ["prepare", "split", "encode", "head", "merge"]
VALUES = [
    *(2, 8, 448, 0.6, True, False, "d", *POOLINGS, *SOLVERS, *TARGETS),
    *(["overlap"], [7], {"a": "b"}, {"a": "train"}, {"a": [1.0]}, {"a": {}}),
]
STUDY = """
[datasets.d]
source = "labels.csv"
folds = 2
[encoders.e]
weights = "{weights}"
mean = [0.5]
std = [0.5]
[sweep]
seeds = [0]
"""


def literals(annotation):
    if isinstance(annotation, str):
        yield annotation
    for part in get_args(annotation):
        yield from literals(part)


def with_another(settings, name):
    """A copy with another value that the field takes. A new field that takes none of these needs one in VALUES."""
    field = type(settings).model_fields[name]
    adapter = TypeAdapter(Annotated[(field.annotation, None, *field.metadata)])
    for candidate in [*literals(field.annotation), *VALUES]:
        try:
            value = adapter.validate_python(candidate)
        except ValidationError:
            continue
        if value != getattr(settings, name):
            return settings.model_copy(update={name: value})
    raise AssertionError(f"no other value for {name}")


@pytest.fixture(autouse=True)
def project(in_scratch_folder, monkeypatch):
    """Empty images, and weights that are hashed but never loaded."""
    rows = ["image,label,patient,other"]
    for number in range(20):
        Path(f"{number}.jpg").touch()
        rows.append(f"{number}.jpg,{number % 2},p{number},{number // 2 % 2}")
    Path("labels.csv").write_text("\n".join(rows))
    Path("e.pth").write_text("some weights")
    Path("d").write_text("other weights")

    def pin(wanted, cache):
        return wanted.model_copy(update={"sha256": hash_file(wanted.path)})

    monkeypatch.setattr(planned_encoder, "pin", pin)
    monkeypatch.setattr(planned_encoder, "checked_weights", lambda weights, *_: weights)


def resolved(weights="e.pth", **overrides):
    Path("uwfmil.toml").write_text(STUDY.format(weights=weights))
    return resolve_study(None, {}, overrides)


def planned(study, cohorts=None):
    stamps = ImageStamps(Path("out/state"))
    cohorts = stamps.trace(cohorts or read_cohorts(study.datasets))
    planner = SweepPlanner(study, cohorts, stamps, Path("out").absolute(), Path("cache").absolute(), "cuda")
    return planner.plan(with_report=False)


def stages_changed(before, after):
    """Those in which every task has a new key."""
    old_keys = {task.key for task in before.tasks}
    unchanged = {task.stage for task in after.tasks if task.key in old_keys}
    return [stage for stage in STAGES if stage not in unchanged]


def with_method(study, method):
    return study._replace(arms=[study.arms[0]._replace(method=method)], images=method.images)


@pytest.mark.parametrize("section", Method.model_fields)
def test_each_setting_of_the_method(section):
    tuning = {"finetune.blocks": 1, "finetune.cache": True} if section == "finetune" else {}
    study = resolved(**{"head.pooling": "mean-max"}, **tuning)  # a pooling that every solver takes
    method = study.arms[0].method
    before = planned(study)
    weights = study.encoders["e"]
    for name in type(getattr(method, section)).model_fields:
        setting = f"{section}.{name}"
        edited = method.model_copy(update={section: with_another(getattr(method, section), name)})
        expected = ["encode", "head", "merge"]
        if section == "images":
            expected = STAGES
        elif section == "head" or setting in ("encode.pooling", "finetune.learning_rate"):
            expected = ["head", "merge"]
        elif setting == "finetune.cache":  # both ways give the same numbers
            expected = []
        assert stages_changed(before, planned(with_method(study, edited))) == expected, setting

        stores = {feature_store(Path("cache"), each, weights, "fp32").key for each in (method, edited)}
        is_in_store_key = "encode" in expected and setting != "encode.precision"  # which is resolved first
        assert len(stores) == 1 + is_in_store_key, setting


def test_a_future_setting_joins_the_features_key_and_leaves_it_alone_at_its_default():
    class NewEncoding(Encoding):
        flips: bool = False

    class NewMethod(Method):
        encode: NewEncoding = NewEncoding()

    methods = [Method(), NewMethod(), NewMethod(encode={"flips": True})]
    weights = Weights(name="e", library="timm")
    today, default, edited = (feature_store(Path(), method, weights, "fp32").key for method in methods)
    assert today == default != edited


@pytest.mark.parametrize("name", OwnEncoder.model_fields)
def test_each_setting_of_a_checkpoint(name):
    study = resolved()
    own = OwnEncoder(weights="e.pth", mean=[0.5], std=[0.5])
    edited = study._replace(encoders={"e": with_another(own, name).named("e", Path.cwd())})
    assert stages_changed(planned(study), planned(edited)) == ["encode", "head", "merge"]


@pytest.mark.parametrize("change", [{"pooling": "cls"}, {"mean": [0.4]}, {"std": [0.4]}])
@pytest.mark.parametrize("has_ended", [True, False])
def test_each_setting_of_a_pretrain_run_s_encoder(change, has_ended, monkeypatch):
    """Such an encoder goes by its run's id, which its settings do not change."""
    write_json(Path("run/run.json"), {"id": "the-run"})
    monkeypatch.setattr(planned_encoder, "is_active", lambda _: True)
    monkeypatch.setattr(planned_encoder, "planned_run", lambda _: None)
    if has_ended:
        Path("run/encoder.safetensors").write_text("some weights")
        Ledger(Path("run/state")).write("done", "the-run", {"result": {"sha256": hash_file("run/encoder.safetensors")}})
    edited = resolved("run", **{f"encoders.e.{name}": value for name, value in change.items()})
    assert stages_changed(planned(resolved("run")), planned(edited)) == ["encode", "head", "merge"]


def test_each_setting_of_a_data_set():
    study = resolved()
    cohort = read_cohorts(study.datasets)["d"]
    before = planned(study)
    for name in Dataset.model_fields.keys() - {"encoders", "seeds"}:  # those two choose the runs
        edited = replace(cohort, spec=with_another(cohort.spec, name))
        expected = ["split", "head", "merge"]
        # The heads depend on the images themselves, and on no column that is used after them.
        if name in ("source", "image_root", "by", "graders", "covariates", "categories"):
            expected = ["split", "merge"]
        assert stages_changed(before, planned(study, {"d": edited})) == expected, name


@pytest.mark.parametrize(("section", "kind"), [("report", Report), ("clinical", Clinical)])
def test_each_setting_of_the_report(section, kind):
    study = resolved()
    before = planned(study)
    for name in kind.model_fields:
        edited = study._replace(**{section: with_another(getattr(study, section), name)})
        assert stages_changed(before, planned(edited)) == ["merge"], name


def test_a_default_that_is_spelt_out_changes_nothing():
    spelt_out = resolved(**{"head.learning_rate": 0.001, "encode.depths": 1, "datasets.d.validation": 0.2})
    assert stages_changed(planned(resolved()), planned(spelt_out)) == []


def test_the_count_of_runs_is_the_plan_s():
    study = resolved(
        **{
            "datasets.d.targets": ["label", "other"],
            "sweep.label_fractions": [1, 0.5, 0.5],
            "grid.head.epochs": [1, 2, 3],
            "variants.more.seeds": [4, 5, 5],
        }
    )
    heads = sum(task.stage == "head" for task in planned(study).tasks)
    assert count_runs(study.arms, read_cohorts(study.datasets), len(study.label_fractions)) == heads == 2 * 2 * 2 * 6


def test_too_many_arms_are_refused_before_any_is_made(monkeypatch):
    monkeypatch.delattr(definition, "grid_variants")
    monkeypatch.delattr(definition, "Arm")
    flags = [f"--set=grid.head.epochs={list(range(1, 501))}", "--seeds=1000", "--encoder=a", "--encoder=b"]
    started = time.process_time()
    refusal = uwfmil("sweep", "--data=labels.csv", *flags, expect=2).err
    assert "at least 1,002,000 runs, over the limit of 200,000" in refusal
    assert time.process_time() - started < 2


def test_too_many_folds_and_targets_are_refused_before_any_is_dealt(monkeypatch):
    monkeypatch.delattr(start, "check_cohort")
    monkeypatch.delattr(start, "SweepPlanner")
    flags = ["--seeds=1000", "--folds=101", "--target=label", "--target=other", "--encoder=e.pth", "--device=cpu"]
    assert "has 202,000 runs" in uwfmil("sweep", "--data=labels.csv", *flags, expect=2).err
