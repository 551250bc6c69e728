"""Finds the state in a command's output folder."""

from contextlib import suppress
from pathlib import Path

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.step import Step
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile, read_json
from uwfmil.shards import PRIVATE


def ledger_for(out: Path, last_step: type[Step], state: str = STATE) -> Ledger:
    """The ledger of a folder that is new, or was made by the command whose plan ends in `last_step`."""
    ledger = Ledger(out / state)
    nearest = next(path for path in (out / state, *(out / state).parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed; move it, or choose another --out.")
    _require_own_state(ledger.folder)
    for found in _existing_ledgers(out):
        with suppress(DamagedFile):  # this command will write its plan again
            plan, _ = found.current()
            if not plan.ends_with(last_step):
                raise InputError(f"{out} holds the output of another uwfmil command; choose another --out.")
    return ledger


def find_ledger(folder: Path) -> Ledger:
    ledgers = _existing_ledgers(folder)
    if not ledgers:
        raise InputError(
            f"{folder} is not the output of sweep, train, predict, pretrain or shard; give the folder that --out named."
        )
    return ledgers[0]


def _existing_ledgers(out: Path) -> list[Ledger]:
    candidates = [Ledger(out / STATE), Ledger(out / PRIVATE / STATE)]
    return [ledger for ledger in candidates if ledger.exists()]


def _require_own_state(folder: Path) -> None:
    """A folder that merely has the same name may hold JSON files with the names that ours would have."""
    if (folder / "plans").is_dir() or (folder / "done").is_dir():
        return
    for path in folder.glob("*.json"):
        try:
            if path.stat().st_size:
                read_json(path)
        except InputError:
            raise InputError(f"{folder} holds files that are not uwfmil's; move it, or choose another --out.") from None
