"""Refuses labels that would be misread: marks of a missing value, one class spelt two ways, and joined labels.

Each message gives the flags that settle the matter either way.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from uwfmil.core.errors import InputError, listed
from uwfmil.targets.labels import MAX_CLASSES, Cells, are_numbers, distinct_labels, identity, is_whole_number
from uwfmil.targets.wording import JOINERS, NEGATIONS, is_missing, is_ungradable, telling_words

MAX_CLASSES_TO_OFFER = 12  # a message does not offer a longer list to paste
MIN_LETTERS_FOR_A_TYPO = 5  # shorter names, such as NPDR and PDR, differ by one letter on purpose

_NO = {"no", "n", "false", "neg", "negative"}
_YES = {"yes", "y", "true", "pos", "positive"}
_HEALTHY = {"normal", "norm", "nl", "healthy", "wnl", "control"}
_SYNONYMS = (_NO | {"0"}, _YES | {"1"}, _HEALTHY | {"n"})
_MISSING_CODE = re.compile(r"-1|-9+|999+")


def refuse_missing_markers(cells: Cells) -> None:
    """NA, ? and `not provided` are no labels, for any kind of target."""
    declared = set(map(identity, cells.declared))
    labels = distinct_labels(cells.texts)
    markers = [label for label in labels if is_missing(label) and identity(label) not in declared]
    if markers and set(labels) != {"+", "-"}:
        raise _looks_missing(cells, markers, unordered=True)


def refuse_garbled_labels(cells: Cells) -> None:
    """Text that was opened in the wrong encoding and saved has lost its letters, so two classes can read as one."""
    declared = set(map(identity, cells.declared))
    if any(re.search("[\ufffd\x1b]", text) and identity(text) not in declared for text in set(cells.texts)):
        raise InputError(f"{cells.source}: some labels were garbled by a wrong encoding; export them again as UTF-8.")


def refuse_negative_codes(cells: Cells) -> None:
    """-1 marks a missing label far more often than a class below 0."""
    labels = list(distinct_labels(cells.texts))
    negatives = [label for label in labels if is_whole_number(label) and int(label) < 0]
    is_measurement = len(negatives) > 3  # such as refractions, for which another message offers regression
    if negatives and not is_measurement and set(labels) != {"-1", "1"}:
        raise _looks_missing(cells, negatives, unordered=not are_numbers(labels))


def refuse_undecided_answers(cells: Cells) -> None:
    """`ungradable` beside other classes, or any third answer beside yes and no."""
    labels = list(distinct_labels(cells.texts))
    if len(labels) < 3:  # gradable against ungradable is a task of its own
        return
    if sum(map(is_whole_number, labels)) > 1:  # words among numbered grades have their own message
        return
    keys = set(map(identity, labels))
    if keys & _NO and keys & _YES:
        undecided = [label for label in labels if identity(label) not in _NO | _YES]
    else:
        undecided = [label for label in labels if is_ungradable(label) or re.fullmatch("9+", label)]
        if keys & _HEALTHY:  # `none` is then no word for health, but Python's for a missing value
            undecided += [label for label in labels if identity(label) in ("none", "nil")]
    if undecided:
        raise _looks_missing(cells, undecided, unordered=True)


def _looks_missing(cells: Cells, markers: list[str], *, unordered: bool) -> InputError:
    message = f"{cells.source}: {listed(markers)} looks like a missing label; "
    message += f"leave it out with {cells.flag('drop', markers)}"
    classes = [*cells.declared, *markers] if cells.declared else list(distinct_labels(cells.texts))
    if len(classes) > MAX_CLASSES_TO_OFFER:
        return InputError(f"{message} or, if it is a class, list every class with --classes")
    if are_numbers(classes):
        classes.sort(key=int)
    return InputError(f"{message} or keep it as a class with {_classes_flags(cells, classes, unordered)}")


def _classes_flags(cells: Cells, classes: list[str], unordered: bool) -> str:
    flags = cells.flag("classes", classes)
    if unordered and len(classes) > 2:  # or the list would be taken for the order of grades
        flags += f" {cells.flag('task', 'multiclass')}"
    return flags


def refuse_codes_among_measurements(cells: Cells, numbers: Sequence[float]) -> None:
    """-1 or -999 as the only negative value of a measurement, or 999 far above all the others."""
    values = sorted(set(numbers))
    if len(values) < 3:
        return
    outliers = []
    if values[0] < 0 <= values[1] and (values[1] > 1 or numbers.count(values[0]) > 1):
        outliers.append(values[0])
    if values[-1] > 2 * values[-2] > 0:
        outliers.append(values[-1])
    confirmed = set(map(identity, cells.mapped_to))
    for value in outliers:
        code = f"{value:g}"
        if _MISSING_CODE.fullmatch(code) and code not in confirmed:
            raise InputError(
                f"{cells.source}: {code} looks like a missing label; leave it out with {cells.flag('drop', [code])} "
                f"or keep it as a measurement with {cells.flag('map', {code: code})}"
            )


def refuse_second_spellings(cells: Cells) -> None:
    """`normal` and `normal.`, `tumor` and `tumour`, or `Y` and `yes` would each be two classes."""
    counts = distinct_labels(cells.texts)
    commonest_first = sorted(counts, key=lambda label: (-counts[label], len(label)))
    renames = second_spellings(commonest_first)
    if not renames:
        return
    rare, common = next(iter(renames.items()))
    message = f"{cells.source}: {rare!r} and {common!r} look like one class spelt two ways; "
    message += f"join them with {cells.flag('map', renames)}"
    if len(counts) > MAX_CLASSES_TO_OFFER:
        raise InputError(f"{message} or, if they differ, list every class with --classes")
    raise InputError(f"{message} or keep them apart with {_classes_flags(cells, list(counts), unordered=True)}")


def second_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Each label that looks like another spelling of an earlier one, with that one."""
    if len(labels) > MAX_CLASSES:  # these are no classes, which is said elsewhere
        return {}
    parts = {label: _significant_parts(label) for label in labels}
    renames: dict[str, str] = {}
    for earlier, later in combinations(labels, 2):
        if earlier not in renames and _are_alike(parts[earlier], parts[later]):
            renames.setdefault(later, earlier)
    return renames


def _significant_parts(label: str) -> list[str]:
    """Its words, its numbers, and signs such as those of DME+ or <2. Accents and other punctuation go."""
    text = unicodedata.normalize("NFKD", label)
    text = re.sub(r"[\u0300-\u036f]", "", text)
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    text = re.sub(r"[ao]e(?=[dmv])", "e", text)  # oedema, haemorrhage and naevus, as Americans spell them
    text = re.sub(r"(?<![\d.,])0+(?=\d)", "", text)  # grade 01
    return telling_words(re.findall(r"\d+(?:[.,]\d+)?|[^\W\d_]+|^-|-(?=\)?$)|[+<>=≤≥±]", text))


def _are_alike(first: list[str], second: list[str]) -> bool:
    joined = {_joined(first), _joined(second)}
    if len(joined) == 1:
        return bool(first)
    if any(joined <= synonyms for synonyms in _SYNONYMS):
        return True
    if _is_initials(first, second) or _is_initials(second, first):
        return True
    if len(first) != len(second):
        return False
    # Of more words the order can matter, as in `DR without DME`.
    if len(first) == 2 and first == second[::-1] and "".join(first).isalpha():
        return True
    differing = [(one, other) for one, other in zip(first, second, strict=True) if one != other]
    return len(differing) == 1 and (set(differing[0]) <= NEGATIONS or _is_typo(*differing[0]))


def _is_initials(short: list[str], long: list[str]) -> bool:
    """As DR is of diabetic retinopathy."""
    return len(long) > 1 and "".join(long).isalpha() and short == ["".join(word[0] for word in long)]


def _joined(parts: list[str]) -> str:
    """Without spaces, except between numbers: `no DR` is `nodr`, but `1-2` is not `12`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(parts))


def _is_typo(one: str, other: str) -> bool:
    """Whether two words differ by one letter that was added, changed, or swapped with its neighbour."""
    short, long = sorted((one, other), key=len)
    if len(short) > 3 and long == f"{short}s":
        return True
    if len(short) < MIN_LETTERS_FOR_A_TYPO or not (short + long).isascii() or not (short + long).isalpha():
        return False
    at = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    if short == long[:at] + long[at : at + 2][::-1] + long[at + 2 :]:
        return True
    if len(short) < len(long):
        return at > 0 and short == long[:at] + long[at + 1 :]  # atypical is not typical
    return at > 1 and short[at + 1 :] == long[at + 1 :]  # nor is a macroaneurysm a microaneurysm


def refuse_joined_labels(cells: Cells) -> None:
    """A cell is taken to join labels where its parts turn up in other cells too."""
    labels = list(distinct_labels(cells.texts))
    for joiner in JOINERS[:-1]:  # a space is in too many names to be a sign of it
        parts_of = {label: _parts(label, joiner) for label in labels}
        cells_with: Counter[str] = Counter()
        for parts in parts_of.values():
            cells_with.update(set(parts))
        for label, parts in parts_of.items():
            is_decimal = joiner == "," and re.fullmatch(r"[+-]?\d+,\d+", label)
            if len(parts) < 2 or not all(parts) or is_decimal:
                continue
            recurring = [cells_with[part] > 1 for part in parts]
            if all(recurring) or (joiner in ";|" and any(recurring)):
                raise InputError(
                    f"{cells.source}: cells such as {label} hold several labels; "
                    f"pass {cells.flag('task', 'multilabel')} to predict each, "
                    f"or {cells.flag('task', 'multiclass')} to take each cell as one class."
                )


def _parts(label: str, joiner: str) -> list[str]:
    return [part.strip("[]'\" ") for part in identity(label).split(joiner)]
