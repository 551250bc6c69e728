"""Tells from their names which of another tool's images are held out from training."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

# Whole words only, so that `latest` and `contest` name no split.
SPLIT_WORDS = {
    "train": r"train|training|trainval|trainvalid",
    "val": r"val|valid|validate|validating|validation|dev|devel|development",
    "test": r"test|tests|testing|tst|holdout|heldout|eval|evaluate|evaluation",
}
# These can follow with no space, as in `testset`. Challenges have `testa` and `testb`.
NOUNS = r"sets?|data|dataset|splits?|shards?|images|imgs|folds?|parts?|[ab]"


def tar_splits(tars: Sequence[Path]) -> list[str]:
    """The split of each tar. A name that holds images out wins over one that does not."""
    shared_folder = Path(os.path.commonpath([tar.parent for tar in tars]))
    splits = []
    for tar in tars:
        # The tar's own name, then its folders from the nearest up, as far as they tell it from the other tars.
        names = reversed(tar.relative_to(shared_folder).parts)
        said = [split for split in map(_split_among_words, names) if split]
        # The shared folder may be named for anything, like `test-run-3`, so only its whole name counts.
        said = said or [_split_of_whole_name(shared_folder.name)]
        splits.append(_first_held_out(said))
    return splits


def member_split(name: str) -> str:
    """The split of an image inside a tar, as in `test/1.png` or `val_1.png`."""
    path = PurePosixPath(name)
    said = [_split_of_whole_name(folder) for folder in reversed(path.parent.parts)]
    said += [_split_of_word(word) for word in _words(path.name)[:1]]
    return _first_held_out(said)


def _first_held_out(splits: Sequence[str]) -> str:
    return next((split for split in splits if split in ("val", "test")), "train")


def _words(name: str) -> list[str]:
    """`EyesHeld-Out_01` has the words `eyes` and `heldout`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    joined = re.sub(r"(hold|held)[^a-z]*out", r"\1out", spaced)
    return re.findall(r"[a-z]+", joined)


def _split_of_word(word: str) -> str:
    for split, spellings in SPLIT_WORDS.items():
        if re.fullmatch(f"({spellings})({NOUNS})?", word):
            return split
    return ""


def _split_among_words(name: str) -> str:
    """The last one counts, as in `train_test_split-train-000.tar`."""
    said = [split for split in map(_split_of_word, _words(name)) if split]
    return said[-1] if said else ""


def _split_of_whole_name(name: str) -> str:
    """Of a name that says nothing else, like `Test`, `val2017` or `test_images`."""
    return _split_of_word("".join(_words(name)))
