"""What the usual words for a label say about it."""

import re
import shlex
from collections import Counter

from uwfmil.core.errors import InputError, listed
from uwfmil.targets.labels import Cells, identity, plain_flag

JOINERS = (";", "|", ",", "+", "/", " ")
NAMED_NEGATIVE = 3
MOST_TO_KEEP = 12  # past this many values, a column is not one of classes
_NEGATIVES = re.compile(
    r"normals?|healthy|controls?|none|no|n|non|neg|negatives?|false|f|absent|benign|unaffected|wnl|nil|clear|\(?-\)?"
    r"|no (findings?|disease|abnormality|pathology)|nein|gesund|sain|sano|正常|阴性"
)
_HEALTHY_WORD = re.compile(r"\b(normal|healthy|controls?|negative|benign|free|absent)\b")
_NEGATED = re.compile(r"\b(no|non|not|without)\b")
_MISSING = re.compile(r"n[/.]?a\.?|<na>|nan|null|nd|missing|unknown|not available|\?+|\.|[-–—]+|#[a-z/0]+[!?]?")


def negativity(name: str, other: str) -> int:
    """How surely `name` is the negative class beside `other`. The surest is NAMED_NEGATIVE."""
    # Words are parted however they were joined: NoDR, no_dr and 0-Normal.
    words, rest = (
        " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text))).casefold()
        for text in (name, other)
    )
    if _NEGATIVES.fullmatch(words or name) and not (words == "f" and rest != "t"):
        return NAMED_NEGATIVE
    squeezed, theirs = words.replace(" ", ""), rest.replace(" ", "")
    if theirs and squeezed in (f"{prefix}{theirs}" for prefix in ("no", "non", "not", "n")):
        return 0 if _HEALTHY_WORD.search(rest) else 2  # "not healthy" is ill
    return int(bool(_HEALTHY_WORD.search(words)) != bool(_NEGATED.search(words)))


def negative_then_positive(classes: list[str], cells: Cells) -> list[str]:
    first, second = classes
    is_backwards = not cells.declared and negativity(second, first) > negativity(first, second)
    return [second, first] if is_backwards else classes


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(identity(text)))


def refuse_missing_markers(cells: Cells) -> None:
    declared, texts = set(map(identity, cells.declared)), sorted(set(cells.texts))
    markers = [text for text in texts if is_missing(text) and identity(text) not in declared]
    if not markers or set(texts) == {"+", "-"}:
        return
    drop = " ".join(
        f"--drop={shlex.quote(marker)}" if marker[0] == "-" else plain_flag("drop", marker) for marker in markers
    )
    message = f"{cells.source}: {listed(markers)} looks like a missing label; leave it out with {drop}"
    names = [*cells.declared, *markers] if cells.declared else list({identity(text): text for text in texts}.values())
    if len(names) > MOST_TO_KEEP:
        raise InputError(message)
    unordered = f" {cells.flag('task', 'multiclass')}" if len(names) > 2 else ""
    raise InputError(f"{message} or keep it as a class with {cells.flag('classes', names)}{unordered}")


def refuse_joined_labels(cells: Cells) -> None:
    """A cell is taken to join labels where its parts turn up in other cells too."""
    texts = sorted({identity(text): text for text in set(cells.texts)}.items())
    for sign in JOINERS[:-1]:
        parts = [[part.strip("[]'\" ") for part in key.split(sign)] for key, _ in texts]
        counts = Counter(part for each in parts for part in set(each))
        for (_, text), each in zip(texts, parts, strict=True):
            shared = [counts[part] > 1 for part in each]
            is_number = sign == "," and re.fullmatch(r"[+-]?\d+,\d+", text)
            if len(each) > 1 and all(each) and not is_number and (any(shared) if sign in ";|" else all(shared)):
                each_label, whole = (cells.flag("task", task) for task in ("multilabel", "multiclass"))
                raise InputError(
                    f"{cells.source}: cells such as {text} hold several labels; pass {each_label} to predict each, "
                    f"or {whole} to take each cell as one class."
                )
