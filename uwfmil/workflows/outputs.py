"""Finds the state in a command's output folder."""

from contextlib import suppress
from pathlib import Path

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.step import Step
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile
from uwfmil.shards import PRIVATE


def _ledgers(out: Path) -> list[Ledger]:
    return [ledger for ledger in (Ledger(out / STATE), Ledger(out / PRIVATE / STATE)) if ledger.exists()]


def ledger_for(out: Path, last: type[Step], state: str = STATE) -> Ledger:
    """Of a folder that is new, or was made by the command that ends in `last`."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give --out a folder.")
    for ledger in _ledgers(out):
        with suppress(DamagedFile):  # this command will write its plan again
            if not ledger.current()[0].ends_with(last):
                raise InputError(f"{out} holds the output of another uwfmil command; choose another --out.")
    return Ledger(out / state)


def find_ledger(folder: Path) -> Ledger:
    if not (found := _ledgers(folder)):
        raise InputError(
            f"{folder} is not the output of sweep, train, pretrain or shard; give the folder that --out named."
        )
    return found[0]
