"""A study file, flags and --set as one checked study, and the runs that it asks for."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uwfmil.cohort.settings import Dataset, as_tables
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError, choices, listed
from uwfmil.core.files import Json
from uwfmil.core.messages import say
from uwfmil.encoders.settings import Finetune
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.encoders.trial import Use
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.method import RECIPES, Method
from uwfmil.workflows.sweep.search import grid_variants
from uwfmil.workflows.sweep.settings import Study, Variant

STUDY_FILE = Path("uwfmil.toml")


class Arm(NamedTuple):
    dataset: str
    encoder: str
    variant: str
    method: Method
    seeds: list[int]


class Definition(NamedTuple):
    study: Study  # with absolute paths
    base_variant: str
    arms: list[Arm]
    encoders: dict[str, Weights]
    candidates: list[str]  # the variants that the grid made

    def uses(self, encoder: str) -> list[Use]:
        methods = [arm.method for arm in self.arms if arm.encoder == encoder]
        return [Use(method.encode, method.finetune.blocks, method.images.channels) for method in methods]

    def base_method(self) -> Method:
        return _method(self.study, Variant(), self.base_variant)


def load_study(path: Path | None, dataset: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Study, Path]:
    """`dataset` holds --data and the flags that describe it. Also returns what the file's paths are relative to."""
    if path is None and "source" not in dataset:
        if not STUDY_FILE.exists():
            raise InputError(f"There is no {STUDY_FILE} here; give --data, name a study file, or run `uwfmil init`.")
        path = STUDY_FILE
    content, base = (read_toml(path, "study"), path.absolute().parent) if path else ({}, Path.cwd())
    content, overrides = (
        _with_absolute_paths(_with_target_tables(content), base),
        _with_target_tables(nested(overrides)),
    )
    dataset = {name: as_tables(value) if name == "targets" else value for name, value in dataset.items()}
    if "source" in dataset:
        source = Path(dataset["source"]).expanduser().absolute()
        content["datasets"] = {source.resolve().name if source.is_dir() else source.stem: dict(dataset)}
    elif isinstance(content.get("datasets"), dict):
        content["datasets"] = {name: _with_flags(spec, dataset) for name, spec in content["datasets"].items()}
    content = _with_absolute_paths(merged(content, overrides), Path.cwd())
    if isinstance(own := content.get("encoders"), dict) and own and isinstance(content.get("sweep", {}), dict):
        content = merged({"sweep": {"encoders": list(own)}}, content)  # those described, unless others are listed
    study = validated(Study, content, str(path) if path else "Settings")
    if not study.datasets:
        raise InputError(f"{path} names no data; add a [datasets.NAME] table with a source, or give --data.")
    return study, base


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}  # validation reports the others


def _with_target_tables(content: Json) -> Json:
    """Before any merging, so that a setting for one target leaves the others in place."""
    specs = {name: _table(spec) for name, spec in _table(content.get("datasets")).items()}
    tables = {name: {"targets": as_tables(spec["targets"])} for name, spec in specs.items() if "targets" in spec}
    return merged(content, {"datasets": tables}) if tables else content


def _with_flags(spec: Any, flags: Mapping[str, Any]) -> Any:
    """--allow adds to a study's list, and --target chooses among its targets, which keep their settings."""
    if not isinstance(spec, dict):
        return spec
    result = merged(spec, flags)
    if "allow" in flags and isinstance(spec.get("allow"), list):
        result["allow"] = spec["allow"] + flags["allow"]
    if "targets" in flags:
        result["targets"] = {name: result["targets"][name] for name in flags["targets"]}
    return result


def _with_absolute_paths(content: Json, base: Path) -> Json:
    def absolute(values: Json, names: list[str]) -> Json:
        return {
            name: str(base / Path(values[name]).expanduser()) for name in names if isinstance(values.get(name), str)
        }

    changes: Json = {}
    for name, spec in _table(content.get("datasets")).items():
        if paths := absolute(_table(spec), ["source", "image_root"]):
            changes = merged(changes, {"datasets": {name: paths}})
    if weights := _table(_table(content.get("sweep")).get("weights")):
        changes["sweep"] = {"weights": absolute(weights, list(weights))}
    return merged(content, changes)


def define(path: Path | None, dataset: Mapping[str, Any], overrides: Mapping[str, Any]) -> Definition:
    study, base = load_study(path, dataset, overrides)
    typed = nested(overrides)
    overrides = {f"{section}.{name}": v for section, values in typed.items() for name, v in _table(values).items()}
    base_variant = "default" if study.sweep.recipe == "paper" else study.sweep.recipe
    if base_variant in study.variants:
        raise InputError(f"variants.{base_variant} has the name of the study's own settings; rename it.")
    candidates = grid_variants(study)
    study = study.model_copy(update={"variants": study.variants | candidates})
    arms = list(_arms(study, base_variant, overrides))
    if not arms:
        raise InputError("The study has no runs; give its data sets some encoders.")
    encoders = {name: _weights(name, study, base, overrides) for name in dict.fromkeys(arm.encoder for arm in arms)}
    for name, file in study.sweep.weights.items():
        if name in encoders:
            encoders[name] = encoders[name].model_copy(update={"path": file})
        elif "sweep.encoders" not in overrides or name in overrides.get("sweep.weights", {}):
            raise InputError(f"Weights are given for {name}, which the study does not use; {choices(name, encoders)}.")
    if unused := [name for name in study.encoders if name not in encoders and "sweep.encoders" not in overrides]:
        say(f"The study describes {listed(unused)} and does not use it; list it in sweep.encoders.")
    return Definition(study, base_variant, arms, encoders, list(candidates))


def _arms(study: Study, base_variant: str, overrides: Mapping[str, Any]) -> Iterator[Arm]:
    _require_known_datasets(study)
    for name, variant in {base_variant: Variant(), **study.variants}.items():
        method = _method(study, variant, name)
        for dataset, spec in study.datasets.items():
            if (variant.datasets is None or dataset in variant.datasets) and spec.encoders != []:
                seeds = ([] if "sweep.seeds" in overrides else variant.seeds or spec.seeds) or study.sweep.seeds
                for encoder in dict.fromkeys(_encoders(study, spec, variant, "sweep.encoders" in overrides)):
                    yield Arm(dataset, encoder, name, method, sorted(set(seeds)))


def _encoders(study: Study, spec: Dataset, variant: Variant, overridden: bool) -> list[str]:
    if overridden:
        return [name for name in study.sweep.encoders if variant.encoders is None or name in variant.encoders]
    return variant.encoders or spec.encoders or study.sweep.encoders


def _require_known_datasets(study: Study) -> None:
    for name, variant in study.variants.items():
        for dataset in variant.datasets or []:
            if dataset not in study.datasets:
                raise InputError(f"variants.{name}: {dataset} is not a data set; {choices(dataset, study.datasets)}.")
    real = [name for name, spec in study.datasets.items() if spec.source]
    for name, spec in study.datasets.items():
        for dataset in filter(None, (spec.train_on, spec.test_on)):
            if dataset not in real:
                raise InputError(
                    f"datasets.{name}: {dataset} is not a data set with a source; {choices(dataset, real)}."
                )


def _method(study: Study, variant: Variant, name: str) -> Method:
    """Later layers win: the study's recipe, its own settings, the variant's recipe, the variant's settings."""
    if shared := sorted(variant.images.keys() & {"bit_depth", "all_modalities"}):
        raise InputError(f"variants.{name}: {shared[0]} decides which images are usable; set it under [images].")
    sections = set(Method.model_fields)
    content = RECIPES[study.sweep.recipe] if variant.recipe is None else {}
    content = merged(content, study.model_dump(include=sections, exclude_unset=True))
    content = merged(merged(content, RECIPES[variant.recipe or "paper"]), variant.model_dump(include=sections))
    if (pooling := POOLINGS.get(str(content["head"].get("pooling")))) and pooling.whole_image:
        content = merged(content, {"images": {"size": TILE}, "tiles": {"size": TILE}, "head": {"position": 0}})
    method = validated(Method, content, f"variants.{name}" if name in study.variants else "Settings")
    return method if method.finetune.blocks else method.model_copy(update={"finetune": Finetune()})


def _weights(name: str, study: Study, base: Path, overrides: Mapping[str, Any]) -> Weights:
    """Paths that were typed on the command line are relative to where it was typed."""
    if name in study.encoders:
        is_typed = "weights" in overrides.get(f"encoders.{name}", {})
        return study.encoders[name].named(name, Path.cwd() if is_typed else base)
    return parse_encoder(name, Path.cwd() if "sweep.encoders" in overrides else base)
