"""The settings of a report."""

from typing import Annotated

from pydantic import Field

from uwfmil.core.config import Settings


class Report(Settings):
    title: str = "uwfmil report"
    images: bool = True
    resamples: Annotated[int, Field(ge=100)] = 1000
