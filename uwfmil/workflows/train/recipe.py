"""The recipe that `uwfmil train` uses when it is given none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uwfmil.core.errors import listed
from uwfmil.core.messages import say
from uwfmil.workflows.sweep.definition import ResolvedStudy, resolve_study
from uwfmil.workflows.sweep.layers import given_settings
from uwfmil.workflows.sweep.study_file import load_study

BEST = "best"
# Any other setting of these sections describes a head or features that the recipe best does not have.
_METHOD_SECTIONS = ("encode", "head", "finetune")
_SUIT_BEST = {
    "encode.precision",
    "encode.normalise",
    "head.epochs",
    "head.patience",
    "head.calibrate",
    "head.fellow_eye",
}


def resolve_training(
    path: Path | None, data_flags: Mapping[str, Any], overrides: Mapping[str, Any], variant: str | None
) -> ResolvedStudy:
    """A study that names no recipe, variant, grid or head of its own gets the recipe best as its base."""
    study, _ = load_study(path, data_flags, overrides)
    if variant not in (None, BEST) or study.grid or "recipe" in study.sweep.model_fields_set:
        return resolve_study(path, data_flags, overrides)

    sections = given_settings(study)
    given = {f"{section}.{name}": value for section in _METHOD_SECTIONS for name, value in sections[section].items()}
    own_method = [name for name in given if name not in _SUIT_BEST]
    if own_method:
        say(f"With {listed(own_method)} set, this trains by the paper's recipe, and not by best; see --recipe.")
        return resolve_study(path, data_flags, overrides)

    # It is added as a variant, since the study's other variants were written as changes to the paper's recipe.
    if BEST not in study.variants:
        as_variant = {f"variants.{BEST}.{name}": value for name, value in {"recipe": BEST, **given}.items()}
        overrides = {**as_variant, **overrides}
    resolved = resolve_study(path, data_flags, overrides)
    images = next((arm.method.images for arm in resolved.arms if arm.variant == BEST), resolved.images)
    return resolved._replace(base_variant=BEST, images=images)
