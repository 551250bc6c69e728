"""What may be changed when a model is applied: how files are decoded, the question, and the report."""

from typing import NamedTuple

from uwfmil.core.config import nested, validated
from uwfmil.core.errors import InputError, choices
from uwfmil.core.files import Json
from uwfmil.imaging.settings import Decoding, Images
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.report.settings import Clinical, Report

SETTABLE = [*(f"images.{name}" for name in Decoding.model_fields), *(f"report.{name}" for name in Report.model_fields)]
BINS = "clinical.bins"


class SiteSettings(NamedTuple):
    """A model's settings at one site."""

    images: Images
    clinical: Clinical
    report: Report


def site_settings(card: ModelCard, referable: str | None, changes: Json) -> SiteSettings:
    """`changes` are those of --set, by their dotted keys. `referable` takes the place of the card's grade."""
    for key in changes:
        if key not in SETTABLE and not key.startswith(BINS):
            allowed = ", ".join([*SETTABLE, BINS])
            raise InputError(f"{key} was fixed when the model was trained; only {allowed} can be set now.")
    target = card.target
    if referable is not None and not target.is_referable(referable):
        grades = [name for name in target.classes if target.is_referable(name)]
        remedy = choices(referable, grades) if grades else "leave --referable out"
        raise InputError(f"{referable} is not one of this model's grades above the lowest; {remedy}.")

    tables = nested(changes)
    return SiteSettings(
        images=validated(Images, card.method.images.model_dump() | tables.get("images", {}), "Settings"),
        clinical=validated(
            Clinical, tables.get("clinical", {}) | {"referable": referable or card.referable}, "Settings"
        ),
        report=validated(Report, {"title": "External validation"} | tables.get("report", {}), "Settings"),
    )
