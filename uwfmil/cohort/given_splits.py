"""The split or the folds that a data set comes with: in a column of any name, or in its folders' names."""

import re
from collections.abc import Collection, Mapping, Sequence

from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, column_key
from uwfmil.core.errors import InputError, listed
from uwfmil.targets.labels import identity, plain_flag
from uwfmil.targets.wording import is_missing

PARTS = ("train", "val", "test")
FOLD = "fold "  # followed by its number, this is the split of an example whose fold is given
MAX_FOLDS = 1000
FOLD_COLUMN = re.compile(r"(k|cv)?[ -]?folds?( ?(id|no|number|index|idx))?")

_PART_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # see resolve_evaluation
}
_FILLER = re.compile(r"(sets?|data|dataset|images?|split)$")  # as in trainset
_SPLIT_COLUMN = re.compile(r"split|partition|subset|hold ?-?out|^(set|usage|phase)$")
_TRUTH_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def _part_named(text: str) -> str:
    """The part that the whole text names, or nothing."""
    letters = re.sub(r"[\W_]+", "", text.casefold())
    return _PART_NAMES.get(_FILLER.sub("", letters), "")


def part_in(name: str) -> str:
    """The one part that a folder's or a file's name mentions, as `a. Training Set` does, or nothing."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    parts = set(map(_part_named, re.findall(r"[a-z]+", spaced.casefold()))) - {""}
    return parts.pop() if len(parts) == 1 else ""


def resolve_evaluation(parts: Sequence[str]) -> list[str]:
    """An evaluation set is for validation where there is a test set, and is otherwise the test set."""
    meaning = "val" if "test" in parts else "test"
    return [meaning if part == "eval" else part for part in parts]


def split_depth(files: Sequence[str]) -> int | None:
    """The first level of the paths at which every folder names a part of a split, and not all the same part."""
    folders = [folder.split("/") for folder in {file.rpartition("/")[0] for file in files}]
    for depth in range(min(map(len, folders), default=0)):
        parts = set(map(part_in, {folder[depth] for folder in folders}))
        if "" not in parts and len(parts) > 1:
            return depth
    return None


def from_table(table: Table, spec: Dataset, taken: Collection[str]) -> tuple[list[str], list[str]]:
    """Each row's split, which is empty if the table gives none, and notes. `taken` are columns with another use."""
    others = table.columns_except(taken)
    fold_columns = _fold_columns(table, spec, others)
    column = None if spec.fold_column else split_column(table, spec, taken)
    if column:
        notes = [f"The column {name} is not used, since there is a split; see --fold-column." for name in fold_columns]
        if not spec.split_column and column != "split":
            notes.append(f"The column {column} is taken as the split; to ignore it, pass --split-column=''")
        return _read_split(table, column, spec.split_map), notes

    if len(fold_columns) > 1:
        example = plain_flag("fold-column", fold_columns[0])
        raise InputError(f"{table.path} has the folds {listed(fold_columns)}; choose, as in {example}")
    notes = []
    if fold_columns:
        if not spec.fold_column:
            notes.append(f"The column {fold_columns[0]} gives the folds; to deal new ones, pass --fold-column=''")
        return _read_folds(table, fold_columns[0]), notes

    for name in others:
        if spec.split_column is None and _SPLIT_COLUMN.search(name) and any(table.column(name)):
            notes.append(f"The column {name} is not used; to make it the split, write train and test in it.")
    return [""] * len(table.rows), notes


def _fold_columns(table: Table, spec: Dataset, others: list[str]) -> list[str]:
    if spec.fold_column is None:
        return [name for name in others if FOLD_COLUMN.fullmatch(name) and any(table.column(name))]
    return [spec.fold_column] if spec.fold_column else []


def split_column(table: Table, spec: Dataset, taken: Collection[str] = ()) -> str | None:
    """The column that was named, or `split`, or else the one whose cells are the names of a split's parts."""
    if spec.split_column is not None or table.has("split"):
        name = "split" if spec.split_column is None else spec.split_column
        return name if name and any(table.column(name)) else None
    found = []
    for name in table.columns_except(taken):
        parts = set(resolve_evaluation(_parts_in_column(table, name)))
        if "train" in parts and parts & {"val", "test"}:
            found.append(name)
    if len(found) > 1:
        example = plain_flag("split-column", found[0])
        raise InputError(f"{table.path} has the splits {listed(found)}; choose, as in {example}")
    return found[0] if found else None


def _parts_in_column(table: Table, column: str) -> list[str]:
    """The part that each cell names, or nothing."""
    cells = table.column(column)
    marked = _part_named(re.sub(r"^(is|in) ?", "", column_key(column)))
    if marked in ("train", "test") and all(cell.casefold() in _TRUTH_VALUES for cell in cells):  # as in is_test
        unmarked = "test" if marked == "train" else "train"
        return [marked if _TRUTH_VALUES[cell.casefold()] else unmarked for cell in cells]
    part_of = {cell: _part_named(cell) for cell in set(cells)}
    return [part_of[cell] for cell in cells]


def _read_split(table: Table, column: str, split_map: Mapping[str, str]) -> list[str]:
    renames = {identity(cell): part for cell, part in split_map.items()}
    named = zip(table.column(column), _parts_in_column(table, column), strict=True)
    parts = [renames.get(identity(cell), part) for cell, part in named]
    if "" in parts:
        index = parts.index("")
        cell = table.column(column)[index]
        remedy = "write train, val or test, or say which it is in the data set's split_map"
        raise InputError(f"{table.where(index)}: the split is {cell!r}; {remedy}.")
    return resolve_evaluation(parts)


def _read_folds(table: Table, column: str) -> list[str]:
    cells = [identity(cell) for cell in table.column(column)]
    for index, cell in enumerate(cells):
        if not cell or cell.startswith("-") or is_missing(cell):
            raise InputError(f"{table.where(index)}: {column} names no fold; fill it in, or pass --fold-column=''")
    folds = sorted(set(cells), key=lambda cell: (len(cell), cell))  # so that 10 follows 9
    if not 2 <= len(folds) <= MAX_FOLDS:
        raise InputError(f"{table.path}: {column} has {len(folds):,} folds; it needs 2 to {MAX_FOLDS}.")
    numbers = {cell: number for number, cell in enumerate(folds)}
    return [f"{FOLD}{numbers[cell]}" for cell in cells]
