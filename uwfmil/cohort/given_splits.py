"""The split or folds that a data set comes with: in a column of any name, or in its folders' names."""

import re
from collections.abc import Collection, Sequence

from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, plain
from uwfmil.core.errors import InputError, listed
from uwfmil.targets.labels import identity, plain_flag
from uwfmil.targets.wording import is_missing

PARTS = ("train", "val", "test")
FOLD = "fold "  # and its number: the split of an image whose fold is given
MOST_FOLDS = 1000
_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # validation where there is a test set, and otherwise the test set
}
_FILLERS = re.compile(r"(sets?|data|dataset|images?|split)$")
FOLD_COLUMN = re.compile(r"(k|cv)?[ -]?folds?( ?(id|no|number|index|idx))?")
_MARKS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def _part(text: str) -> str:
    return _NAMES.get(_FILLERS.sub("", re.sub(r"[\W_]+", "", text.casefold())), "")


def part_in(name: str) -> str:
    """Of a folder or file, whose name can say more, as `a. Training Set` does."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    found = {part for word in words if (part := _part(word))}
    return found.pop() if len(found) == 1 else ""


def settled(parts: Sequence[str]) -> list[str]:
    meaning = "val" if "test" in parts else "test"
    return [meaning if part == "eval" else part for part in parts]


def split_depth(files: Sequence[str]) -> int | None:
    """How far down the paths every folder is a split's."""
    folders = [folder.split("/") for folder in {file.rpartition("/")[0] for file in files}]
    depths = range(min(map(len, folders), default=0))
    found = [d for d in depths if all(part_in(folder[d]) for folder in folders)]
    return next((d for d in found if len({part_in(folder[d]) for folder in folders}) > 1), None)


def from_table(table: Table, spec: Dataset, taken: Collection[str]) -> tuple[list[str] | None, list[str]]:
    """Each row's split, if the table gives one, and notes. `taken` are the columns that have another use."""
    others = _other_columns(table, taken)
    folds = [spec.fold_column] if spec.fold_column is not None else list(filter(FOLD_COLUMN.fullmatch, others))
    folds = [name for name in folds if name and (spec.fold_column or any(table.column(name)))]
    if not spec.fold_column and (column := split_column(table, spec, taken)):
        notes = [f"The column {name} is not used, since there is a split; see --fold-column." for name in folds]
        if not spec.split_column and column != "split":
            notes.append(f"The column {column} is taken as the split; to ignore it, pass --split-column=''")
        return _splits(table, column), notes
    if len(folds) > 1:
        raise InputError(
            f"{table.path} has the folds {listed(folds)}; choose, as in {plain_flag('fold-column', folds[0])}"
        )
    if folds:
        note = f"The column {folds[0]} gives the folds; to deal new ones, pass --fold-column=''"
        return _folds(table, folds[0]), [] if spec.fold_column else [note]
    named = [name for name in others if re.search(r"split|partition|subset|hold ?-?out|^(set|usage|phase)$", name)]
    unused = [name for name in named if spec.split_column is None and any(table.column(name))]
    return None, [
        f"The column {name} is not used; to make it the split, write train and test in it." for name in unused
    ]


def _other_columns(table: Table, taken: Collection[str]) -> list[str]:
    return [name for name in table.header if name and name not in taken and table.header.count(name) == 1]


def split_column(table: Table, spec: Dataset, taken: Collection[str] = ()) -> str | None:
    if spec.split_column is not None or table.has("split"):
        name = "split" if spec.split_column is None else spec.split_column
        return name if name and any(table.column(name)) else None

    def is_split(name: str) -> bool:
        parts = settled(_parts(table, name))
        return "train" in parts and bool({"val", "test"} & set(parts))

    if len(found := list(filter(is_split, _other_columns(table, taken)))) > 1:
        raise InputError(
            f"{table.path} has the splits {listed(found)}; choose, as in {plain_flag('split-column', found[0])}"
        )
    return found[0] if found else None


def _parts(table: Table, column: str) -> list[str]:
    cells = table.column(column)
    side = _part(re.sub(r"^(is|in) ?", "", plain(column)))
    if side in ("train", "test") and all(cell.casefold() in _MARKS for cell in cells):  # as in is_test
        return [side if _MARKS[cell.casefold()] else "test" if side == "train" else "train" for cell in cells]
    known = {cell: _part(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]


def _splits(table: Table, column: str) -> list[str]:
    parts = _parts(table, column)
    if "" in parts:
        cell, (row, _) = table.column(column)[parts.index("")], table.rows[parts.index("")]
        raise InputError(f"{table.path}, row {row}: the split is {cell!r}; write train, val or test.")
    return settled(parts)


def _folds(table: Table, column: str) -> list[str]:
    cells = [identity(cell) for cell in table.column(column)]
    for (row, _), cell in zip(table.rows, cells, strict=True):
        if not cell or cell.startswith("-") or is_missing(cell):
            raise InputError(f"{table.path}, row {row}: {column} names no fold; fill it in, or pass --fold-column=''")
    order = sorted(set(cells), key=lambda cell: (len(cell), cell))
    if not 2 <= len(order) <= MOST_FOLDS:
        raise InputError(f"{table.path}: {column} has {len(order):,} folds; it needs 2 to {MOST_FOLDS}.")
    numbers = {cell: number for number, cell in enumerate(order)}
    return [f"{FOLD}{numbers[cell]}" for cell in cells]
