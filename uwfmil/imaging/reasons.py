"""Why an image is left out. A reason is in our own words, and quotes nothing from the file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from uwfmil.core.errors import listed


class Why(StrEnum):
    """A kind of reason. The values are stored, and must keep their spelling."""

    MISSING = "missing"
    UNREADABLE = "unreadable"
    UNSUPPORTED = "unsupported layout"
    AMBIGUOUS = "ambiguous layout"
    TOO_LARGE = "too large"
    BLANK = "blank"
    SET_ASIDE = "set aside"
    EXCLUDED = "excluded"
    DUPLICATE = "duplicate"
    DROPPED = "dropped"
    REPEATED = "repeated"


class Reason(NamedTuple):
    """Why one image is left out, and what the user can do about it."""

    why: Why
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        """The form that is stored, and that `read` undoes."""
        if self.remedy:
            return f"{self.summary}; {self.remedy}"
        return self.summary

    @classmethod
    def read(cls, stored: str) -> "Reason":
        why, _, rest = stored.partition(": ")
        detail, _, remedy = rest.partition("; ")
        return cls(Why(why), detail, remedy)

    @property
    def summary(self) -> str:
        return f"{self.why}: {self.detail}"

    @property
    def is_fault(self) -> bool:
        """False for a sound image that is not wanted."""
        return self.why not in (Why.SET_ASIDE, Why.EXCLUDED, Why.DUPLICATE, Why.DROPPED, Why.REPEATED)


NO_FILE = Reason(Why.MISSING, "no such file")


class Rejected(Exception):
    """Raised for an image that cannot be used. The rest of its data set goes on without it."""

    def __init__(self, why: Why, detail: str, remedy: str = "") -> None:
        self.reason = Reason(why, detail, remedy)
        super().__init__(str(self.reason))


def by_reason(stored: Iterable[str]) -> str:
    """A count of each reason, for a message."""
    counts = Counter(Reason.read(text).summary for text in stored)
    return listed(f"{count:,} {summary}" for summary, count in counts.most_common())


def too_many_rejected(stored: Sequence[str], total: int, limit: float) -> str | None:
    """The message to refuse with, if more than the share `limit` of the images are faulty."""
    faults = [text for text in stored if Reason.read(text).is_fault]
    if len(faults) <= limit * total:
        return None
    commonest = Counter(faults).most_common(1)[0][0]
    return (
        f"{len(faults):,} of {total:,} images cannot be used, over the limit of {limit:.0%} (most often {commonest}); "
        "mend the files, or raise max_rejected."
    )
