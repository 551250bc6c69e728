"""Resolves a study file, flags and --set into the runs that they ask for.

This happens once, at the top of a command. Nothing below reads the study's own tables again.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uwfmil.cohort.covariates.variants import ALONE, is_joint
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import nested
from uwfmil.core.errors import InputError, choices, listed
from uwfmil.core.files import Json
from uwfmil.core.messages import say
from uwfmil.encoders.sources.base import CHANGE_THE_SETTING, absolute_path
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.encoders.weights import Weights, join
from uwfmil.imaging.settings import Images
from uwfmil.method import Method
from uwfmil.report.settings import Clinical, Report
from uwfmil.workflows.sweep.grid import grid_size, grid_variants
from uwfmil.workflows.sweep.layers import method_of
from uwfmil.workflows.sweep.settings import Study, Variant
from uwfmil.workflows.sweep.study_file import (
    load_study,
    table_or_empty,
)

MAX_RUNS = 200_000


class Arm(NamedTuple):
    """One data set, encoder and variant. It has a run for each target, label fraction, seed and fold."""

    dataset: str
    encoder: str
    variant: str
    method: Method
    seeds: list[int]


class ResolvedStudy(NamedTuple):
    """A study with its recipes, variants, grid, flags and paths all worked out."""

    datasets: dict[str, Dataset]
    encoders: dict[str, Weights]  # those that some arm uses
    arms: list[Arm]
    label_fractions: list[float]  # the largest first
    base_variant: str  # the name that the study's own settings go by
    candidates: list[str]  # the variants that the grid made
    images: Images  # how the pixel checks read an image
    clinical: Clinical
    report: Report
    chunk: int | None  # images to a task, if the user has chosen
    checkpoint_seconds: float
    required_outputs: tuple[str, ...] = ()  # arrays that each run must keep, for a step that follows the heads


class _Typed(NamedTuple):
    """Which settings were typed on the command line. They win over a variant's or a data set's own."""

    sweep: Json
    encoders: Json

    @classmethod
    def of(cls, overrides: Mapping[str, Any]) -> "_Typed":
        tables = nested(overrides)
        return cls(table_or_empty(tables.get("sweep")), table_or_empty(tables.get("encoders")))


def resolve_study(path: Path | None, data_flags: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResolvedStudy:
    """`data_flags` holds --data and the flags that describe it. `overrides` holds other settings, by dotted name."""
    study, base = load_study(path, data_flags, overrides)
    typed = _Typed.of(overrides)
    base_variant: str = study.sweep.recipe
    if base_variant == "paper":
        base_variant = "default"
    if base_variant in study.variants:
        raise InputError(f"variants.{base_variant} has the name of the study's own settings; rename it.")
    _require_known_datasets(study)
    _refuse_names_of_covariates(study)
    label_fractions = sorted(set(study.sweep.label_fractions), reverse=True)
    require_within_limit(_count_seeded_arms(study, typed) * len(label_fractions), is_exact=False)

    candidates = grid_variants(study.grid, study.variants.keys())
    variants = {base_variant: Variant(), **study.variants, **candidates}
    methods = {}
    for name, variant in variants.items():
        where = "Settings" if name == base_variant else f"variants.{name}"
        methods[name] = method_of(study, variant, where)
    arms = [
        Arm(dataset, encoder, name, methods[name], seeds)
        for name, variant in variants.items()
        for dataset, encoders, seeds in _scope(study, variant, typed)
        for encoder in encoders
    ]
    if not arms:
        raise InputError("The study has no runs; give its data sets some encoders.")

    return ResolvedStudy(
        datasets=study.datasets,
        encoders=_encoders_in_use(study, arms, base, typed),
        arms=arms,
        label_fractions=label_fractions,
        base_variant=base_variant,
        candidates=list(candidates),
        images=methods[base_variant].images,
        clinical=study.clinical,
        report=study.report,
        chunk=study.sweep.chunk,
        checkpoint_seconds=study.sweep.checkpoint_seconds,
    )


def require_within_limit(runs: int, *, is_exact: bool = True) -> None:
    if runs > MAX_RUNS:
        count = f"{runs:,}" if is_exact else f"at least {runs:,}"
        raise InputError(f"This study has {count} runs, over the limit of {MAX_RUNS:,}; split it into several.")


def _count_seeded_arms(study: Study, typed: _Typed) -> int:
    """Arms times seeds, by arithmetic alone. Folds and targets multiply this, once the tables have been read."""

    def count(variant: Variant) -> int:
        return sum(len(encoders) * len(seeds) for _, encoders, seeds in _scope(study, variant, typed))

    # Each variant of the grid has the same data sets, encoders and seeds as the study's own settings.
    own_and_grid = (1 + grid_size(study.grid)) * count(Variant())
    return own_and_grid + sum(count(variant) for variant in study.variants.values())


def _scope(study: Study, variant: Variant, typed: _Typed) -> Iterator[tuple[str, list[str], list[int]]]:
    """Each data set that a variant runs on, with its encoders and seeds there."""
    for dataset, spec in study.datasets.items():
        if spec.encoders == []:
            continue
        if variant.datasets is not None and dataset not in variant.datasets:
            continue

        if "encoders" in typed.sweep:
            encoders = [name for name in study.sweep.encoders if variant.encoders is None or name in variant.encoders]
        else:
            encoders = variant.encoders or spec.encoders or study.sweep.encoders

        seeds = study.sweep.seeds
        if "seeds" not in typed.sweep:
            seeds = variant.seeds or spec.seeds or seeds
        yield dataset, list(dict.fromkeys(encoders)), sorted(set(seeds))


def _refuse_names_of_covariates(study: Study) -> None:
    has_covariates = any(spec.covariate_columns for spec in study.datasets.values())
    for name in study.variants:
        if is_joint(name) or (has_covariates and name == ALONE):
            raise InputError(f"variants.{name} has a name that is kept for the runs with covariates; rename it.")


def _require_known_datasets(study: Study) -> None:
    for name, variant in study.variants.items():
        for dataset in variant.datasets or []:
            if dataset not in study.datasets:
                raise InputError(f"variants.{name}: {dataset} is not a data set; {choices(dataset, study.datasets)}.")
    with_source = [name for name, spec in study.datasets.items() if spec.source]
    for name, spec in study.datasets.items():
        for other in (spec.train_on, spec.test_on):
            if other and other not in with_source:
                remedy = choices(other, with_source)
                raise InputError(f"datasets.{name}: {other} is not a data set with a source; {remedy}.")


def _encoders_in_use(study: Study, arms: list[Arm], base: Path, typed: _Typed) -> dict[str, Weights]:
    members = {name: _member_names(name, study, base, typed) for name in dict.fromkeys(arm.encoder for arm in arms)}
    for arm in arms:
        if arm.method.tunes_encoder and len(members[arm.encoder]) > 1:
            raise InputError(f"{arm.encoder} joins frozen features, so it cannot be tuned; {CHANGE_THE_SETTING}.")
    names = dict.fromkeys(member for own in members.values() for member in own)
    encoders = {name: _weights(name, study, base, typed) for name in names}

    # --encoder chooses among a study's encoders, so what the file says of the others is then no mistake.
    is_chosen_by_flag = "encoders" in typed.sweep
    for name, file in study.sweep.weights.items():
        if name in encoders:
            encoders[name] = encoders[name].model_copy(update={"path": file})
        elif not is_chosen_by_flag or name in typed.sweep.get("weights", {}):
            raise InputError(f"Weights are given for {name}, which the study does not use; {choices(name, encoders)}.")
    unused = [name for name in study.encoders if name not in encoders]
    if unused and not is_chosen_by_flag:
        say(f"The study describes {listed(unused)} and does not use it; list it in sweep.encoders.")

    in_use = {}
    for name, own in members.items():
        in_use[name] = join(name, [encoders[member] for member in own]) if len(own) > 1 else encoders[name]
    return in_use


def _member_names(name: str, study: Study, base: Path, typed: _Typed) -> list[str]:
    """A+B joins two encoders, unless that is the name of a file, or one that the study gives."""
    folder = Path.cwd() if "encoders" in typed.sweep else base
    if "+" not in name or name in study.encoders or os.path.exists(absolute_path(name, folder)):  # noqa: PTH110
        return [name]
    members = [member.strip() for member in name.split("+")]
    if not all(members) or len(set(members)) < len(members):
        raise InputError(f"{name} does not join different encoders; write it like resnet50+vit-b-dinov3.")
    return members


def _weights(name: str, study: Study, base: Path, typed: _Typed) -> Weights:
    """A path in the file is relative to `base`, and one on the command line to where it was typed."""
    if name in study.encoders:
        is_typed = "weights" in typed.encoders.get(name, {})
        return study.encoders[name].named(name, Path.cwd() if is_typed else base)
    is_typed = "encoders" in typed.sweep
    return parse_encoder(name, Path.cwd() if is_typed else base)
