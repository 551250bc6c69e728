"""Parsed flags as the values that the study layer takes."""

from argparse import Namespace

from uwfmil.core.files import Json
from uwfmil.core.settings import Dataset


def given(options: Namespace, *names: str) -> Json:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def dataset_flags(options: Namespace) -> Json:
    flags = given(options, *(name for name in Dataset.model_fields if name != "seeds"))
    if "map" in flags:
        flags["map"] = dict(flags["map"])
    return flags | ({"source": options.data} if getattr(options, "data", None) is not None else {})
