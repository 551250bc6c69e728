"""Turns a covariate's cells into numbers or categories, as people really type them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from uwfmil.core.config import Settings
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import identity, plain_flag, spelling
from uwfmil.targets.regression import number_in
from uwfmil.targets.wording import is_missing

Value = float | str
Values = dict[str, list[Value]]  # by covariate: the value of each of an example's images that has one

MAX_CODES = 10  # so few different numbers may be codes, as for a site, and not amounts
MAX_NUMBER = 1e15

_AMOUNT = re.compile(
    r"(?P<before>[<>≤≥]=?)? ?(?P<number>[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?)(?P<after>\+)?"
    r" ?(?P<unit>([^\W\d]|[%°]).*)?"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d{{1,2}}\2\d{{1,4}}|\d{{1,2}}[- ]{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})"
    r"([ t].*)?",  # with or without a time
    re.IGNORECASE,
)
_MISSING_CODE = re.compile(r"-1|-9+|99+|-?(777+|888+)")
_SHORT_FORMS = {"male": "m", "man": "m", "female": "f", "woman": "f", "yes": "y", "no": "n", "left": "l", "right": "r"}


class Covariate(Settings):
    """A column, and how its cells are read."""

    name: str
    kind: Literal["number", "category"]
    unit: str = ""  # that every one of its numbers is written with


class Column(NamedTuple):
    """A covariate's cells, with a way to name the place of each in a message."""

    name: str
    cells: Sequence[str]
    where: Callable[[int], str]

    def error(self, cell: str, fault: str) -> InputError:
        shown = cell if len(cell) <= 40 else f"{cell[:40]}…"
        return InputError(f"{self.where(self.cells.index(cell))}: {self.name} is {shown!r}, {fault}")


class _Amount(NamedTuple):
    """A cell that holds a number, such as 14,5 or 21 mmHg or >90."""

    number: str
    unit: str
    is_bound: bool


def category_key(value: Value) -> str:
    """What categories are compared by, so that F, f and Female are one."""
    key = identity(str(value))
    return _SHORT_FORMS.get(key, key)


def _amount(cell: str) -> _Amount | None:
    match = _AMOUNT.fullmatch(" ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").split()))
    if not match:
        return None
    unit = (match["unit"] or "").replace(" ", "").casefold()
    return _Amount(match["number"], unit, is_bound=bool(match["before"] or match["after"]))


def _filled(cells: Iterable[str]) -> Counter[str]:
    """The cells that hold a value, in the order in which they first come. Beside a +, a - is a value."""
    counts = Counter(cells)
    signs = ("-",) if "+" in counts else ()
    return Counter({cell: n for cell, n in counts.items() if cell in signs or (cell and not is_missing(cell))})


def covariate_of(column: Column, *, is_category: bool) -> Covariate:
    """Settles whether a column holds numbers or categories. `is_category` is the user's word for it."""
    filled = _filled(column.cells)
    category = Covariate(name=column.name, kind="category")
    if is_category:
        return category
    for cell in filled:
        if _DATE.fullmatch(cell):
            raise column.error(cell, "which is a date; give a number in its place, such as age in years.")

    amounts = {cell: amount for cell in filled if (amount := _amount(cell))}
    exact = {cell: amount for cell, amount in amounts.items() if not amount.is_bound}
    units = Counter(exact[cell].unit for cell in filled.elements() if cell in exact)
    if not units:
        return category
    unit, count = units.most_common(1)[0]
    numbers = {identity(amount.number) for amount in exact.values() if amount.unit == unit}
    if len(numbers) <= MAX_CODES and count <= filled.total() / 2:  # such as 1a, 1b, 2 and 3
        return category
    # As a number, a sex of 0 and 1 would silently accept a later table's 1 and 2.
    if len(numbers) <= 2 and count == filled.total():
        return category
    return Covariate(name=column.name, kind="number", unit=unit)


def read_values(column: Column, covariate: Covariate) -> list[Value | None]:
    """Each cell's value, or None where it is missing."""
    filled = _filled(column.cells)
    values: dict[str, Value] = {cell: spelling(cell) for cell in filled}
    if covariate.kind == "number":
        values |= _numbers(column, list(filled), covariate.unit)
    return [values.get(cell) for cell in column.cells]


def _numbers(column: Column, cells: list[str], unit: str) -> dict[str, float]:
    amounts = {}
    for cell in cells:
        amount = _amount(cell)
        if amount is None or (amount.unit != unit and not (amount.is_bound and not amount.unit)):
            expected = f"a number in {unit}" if unit else "a plain number"
            raise column.error(cell, f"where {expected} is expected; write one, or leave it blank if it is missing.")
        amounts[cell] = amount

    # 1,234 is a thousand or one. Another cell such as 0,5 settles it.
    has_decimal_commas = any("," in each.number and number_in(each.number) is not None for each in amounts.values())
    numbers = {}
    for cell, amount in amounts.items():
        number = number_in(amount.number.replace(",", ".") if has_decimal_commas else amount.number)
        if number is None or abs(number) > MAX_NUMBER:
            raise column.error(cell, "which is not a clear number; use a decimal point, and no thousands separator.")
        numbers[cell] = number
    return numbers


def count_bounds(column: Column) -> int:
    """How many cells are like >90, each of which is read as its bound."""
    counts = Counter(column.cells)
    return sum(count for cell, count in counts.items() if (amount := _amount(cell)) and amount.is_bound)


def is_missing_code(number: float) -> bool:
    return bool(_MISSING_CODE.fullmatch(f"{number:.12g}"))


def refuse_missing_codes(column: Column, values: Sequence[Value | None]) -> None:
    """A 999 or a -1 that lies far from the measurements. Taken for one of them, it would swamp the rest."""
    numbers = sorted({value for value in values if isinstance(value, float)})
    measured = [number for number in numbers if not is_missing_code(number)]
    if len(measured) < 3:
        return
    span = measured[-1] - measured[0]
    for number in numbers:
        is_far = number > measured[-1] + 2 * span or number < measured[0] - 2 * span
        is_lone_negative = number < 0 and measured[0] >= 1
        if is_missing_code(number) and (is_far or is_lone_negative):
            remedy = (
                f"leave such cells blank or, if all its numbers are codes, pass {plain_flag('category', column.name)}"
            )
            raise column.error(column.cells[values.index(number)], f"which looks like a code for missing; {remedy}")
