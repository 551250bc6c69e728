"""A card's figures as numbers, so that `predict` can hold a model to them at another site."""

from typing import Literal

from uwfmil.core.config import Settings

REFERRAL_RATE = "referral_rate"  # a metric: the share of cases for which the model answers yes


class Promised(Settings):
    """One figure of a card, with its 95% interval where it has one."""

    metric: str
    question: str = ""  # empty for a score of the whole target, such as QWK
    level: str = ""  # a question's: image, eye or patient
    value: float
    low: float | None = None
    high: float | None = None


class Promise(Settings):
    """What a model's thresholds were set for, and how it did on patients that it had not been fitted to."""

    aim: tuple[Literal["sensitivity", "specificity"], float] | None = None
    figures: list[Promised] = []  # without those that are undefined

    def figure(self, metric: str, question: str = "", level: str = "") -> Promised | None:
        for figure in self.figures:
            if (figure.metric, figure.question, figure.level) == (metric, question, level):
                return figure
        return None

    def referral_rate(self, question: str) -> Promised | None:
        """Among the examples, each of which the model answers for."""
        return self.figure(REFERRAL_RATE, question)
