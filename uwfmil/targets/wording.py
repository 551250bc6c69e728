"""What the common words for a label mean: which of two classes is positive, and which cells hold no label."""

import json
import re

from uwfmil.core.errors import InputError
from uwfmil.targets.labels import Cells, identity

JOINERS = (";", "|", ",", "+", "/", " ")  # what can join several labels in one cell

# How surely a name is that of the negative class.
NAMED_NEGATIVE = 3  # normal
NEGATION_OF_THE_OTHER = 2  # non-referable, beside referable
DESCRIBED_AS_NEGATIVE = 1  # normal fundus

_NEGATIVE = re.compile(
    r"normals?|healthy|controls?|none|no|n|non|neg|negatives?|false|f|absent|benign|unaffected|wnl|nil|clear|\(?-\)?"
    r"|no (findings?|disease|abnormality|pathology)|nl|ctrl|nein|não|gesund|sain|sano|正常|阴性|否"
)
_POSITIVE = re.compile(
    r"yes|true|pos|positives?|present|abnormal|malignant|referable|refer|cases?|diseased?|affected|pathological"
    r"|\(?\+\)?|异常|阳性"
)
_HEALTHY_WORDS = {"normal", "healthy", "control", "controls", "negative", "benign", "free", "absent"}
NEGATIONS = {"no", "non", "not", "without"}
_EMPTY_WORDS = re.compile(r"fundus|fundi|(eye|retina|image|photo|subject|patient|case|group|class|finding)s?")
# Each runs from the milder to the worse. The worse of two is the one that a test is meant to find.
_SEVERITY_SCALES = (
    ("mild", "moderate", "severe", "proliferative"),
    ("early", "intermediate", "late|advanced"),
    ("low", "high"),
    ("inactive", "active"),
    ("stable", "progress(ing|ed|ion|ive)"),
    (
        "benign|na?ev(us|i)|osteomas?|ha?emangiomas?|melanocytomas?|hamartomas?|chrpe",  # the eye's tumours
        "malignant|melanomas?|retinoblastomas?|lymphomas?|carcinomas?|metastas[ei]s|cancer",
    ),
)
_MISSING = re.compile(
    r"n[/.]?a\.?|<na>|nan|null|n[/.]?d\.?|\?+|\.+|/|[-–—_]+|#[a-z/0]+[!?]?|#+|\*+|\\n|n/k|k\.a\."
    r"|missing|unknown|unk|blank|empty|tbd|tbc|todo|pending|excluded?|declined|refused|invalid|error|skip(ped)?"
    r"|unbekannt|desconocido|inconnu|未知|缺失|不详|不明"
    r"|(not yet |not ?|non ?|un|none |to be )(available|provided|given|recorded|reported|stated|specified|known"
    r"|applicable|done|set|defined|graded|labell?ed|rated|read|assessed|examined|evaluated|determined|assigned"
    r"|classified|annotated|tested|measured|collected|documented|entered|reviewed|supplied|found)"
    r"|(no|missing|unknown) (label|grade|data|value|answer|result|record|info|information|image)"
    r"|(no )?(label|grade|diagnosis) (given|provided|recorded|available|missing|unknown|pending)"
    r"|(missing|unknown) diagnosis|(awaiting|pending) (grading|review|results?)|do ?n[o ]?t know"
)
_UNGRADABLE = re.compile(
    r"(not ?|non ?|un)(grade?able|readable|assessable|evaluable|usable|interpretable)"
    r"|(can ?not|can t|could not|unable to) (be )?(grade|assess|determine|read)(e?d)?"
    r"|(poor|bad|low|insufficient|inadequate) (image )?quality|inadequate|indeterminate|uncertain|unsure|unclear"
    r"|inconclusive|not sure|blurr(y|ed)|technical failure|无法判读"
)


def words_of(name: str) -> list[str]:
    """The words of a name in lower case, however they were joined: NoDR, no_dr and 0-no-DR have the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_missing(text: str) -> bool:
    """Whether a cell says that it has no value, as NA and `not provided` do."""
    if _MISSING.fullmatch(identity(text)):
        return True
    has_digits = any(character.isdigit() for character in text)
    return not has_digits and bool(_MISSING.fullmatch(" ".join(words_of(text))))


def is_ungradable(text: str) -> bool:
    """Numbers are passed over, so this also finds a coded answer such as `9 - unknown`."""
    words = " ".join(telling_words(words_of(text)))
    return bool(_UNGRADABLE.fullmatch(words) or _MISSING.fullmatch(words))


def telling_words(words: list[str]) -> list[str]:
    """Without those that say nothing of the class, as `fundus` in `normal fundus`."""
    return [word for word in words if not _EMPTY_WORDS.fullmatch(word)] or words


def negativity(name: str, other: str) -> int:
    """How surely `name` is the negative class beside `other`: from 0, no sign of it, to NAMED_NEGATIVE."""
    words = words_of(name)
    other_words = words_of(other)
    is_female = words == ["f"] and other_words != ["t"]
    if _NEGATIVE.fullmatch(" ".join(words) or name) and not is_female:
        return NAMED_NEGATIVE

    negations = [prefix + "".join(other_words) for prefix in ("no", "non", "not", "n")]
    if other_words and "".join(words) in negations:
        if _HEALTHY_WORDS.intersection(other_words):  # "not healthy" is ill
            return 0
        return NEGATION_OF_THE_OTHER

    is_healthy = bool(_HEALTHY_WORDS.intersection(words))
    is_negated = bool(NEGATIONS.intersection(words))
    if is_healthy == is_negated:
        return 0
    if words[0] in ("no", "without") or words[-1] == "free":
        return DESCRIBED_AS_NEGATIVE
    # "Normal tension glaucoma" and "non-exudative AMD" are diseases: they have a word that the other name lacks.
    own_words = set(words) - _HEALTHY_WORDS - NEGATIONS - set(other_words)
    if all(_EMPTY_WORDS.fullmatch(word) for word in own_words):
        return DESCRIBED_AS_NEGATIVE
    return 0


def negative_then_positive(classes: list[str], cells: Cells) -> list[str]:
    """Puts two classes in order. Where their names do not say which is positive, the user is asked."""
    if cells.declared:
        return classes
    first, second = classes
    for is_negative in (_by_name, _by_code, _by_severity):
        first_is_negative = is_negative(first, second)
        if first_is_negative != is_negative(second, first):
            return [first, second] if first_is_negative else [second, first]
    raise InputError(
        f"{cells.source}: which class is the positive one, that sensitivity is of? List the negative class first.\n"
        f"  If {second} is positive, pass {cells.flag('classes', [first, second])}\n"
        f"  If {first} is positive, pass {cells.flag('classes', [second, first])}\n"
        f"In a study file, that is classes = {json.dumps([first, second], ensure_ascii=False)}, or the reverse."
    )


def _by_name(negative: str, positive: str) -> bool:
    if "benign" in words_of(negative) + words_of(positive):  # negative beside a cancer, but not beside no tumour
        return False
    ours = negativity(negative, positive)
    theirs = negativity(positive, negative)
    if ours or theirs:
        return ours > theirs
    return bool(_POSITIVE.fullmatch(" ".join(words_of(positive)) or positive))


def _by_code(negative: str, positive: str) -> bool:
    """0 and 1, R0 and R2, -1 and 1, or DME- and DME+. Not 1 and 2, since 1 is yes in many forms."""
    negative = identity(negative)
    positive = identity(positive)
    if negative == "0" or (negative, positive) == ("-1", "1"):
        return True
    if "+" in positive and positive.replace("+", "-") == negative:
        return True
    return re.sub(r"\d+", "0", positive) == negative


def _by_severity(negative: str, positive: str) -> bool:
    for scale in _SEVERITY_SCALES:
        lower = _steps_named(negative, scale)
        higher = _steps_named(positive, scale)
        if lower and higher and max(lower) < min(higher):
            return True
    return False


def _steps_named(name: str, scale: tuple[str, ...]) -> list[int]:
    words = words_of(name)
    if NEGATIONS.intersection(words) or {"quality", "vision", "acuity"}.intersection(words):  # of these, high is good
        return []
    return [step for step, pattern in enumerate(scale) if any(re.fullmatch(pattern, word) for word in words)]
