"""`uwfmil cache`: what a cache holds, who uses it, and removing what nobody does."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.errors import InputError
from uwfmil.features.store import ArrayStore
from uwfmil.workflows.sweep.cache_users import users_of

KINDS = {"prepared": "images", "features": "features"}


class Holding(NamedTuple):
    folder: Path
    what: str
    images: int
    files: int
    size: int
    users: list[str]
    is_from_first_release: bool  # which kept no list of users

    @property
    def is_unused(self) -> bool:
        return not self.users and not self.is_from_first_release


def find_cache(place: Path) -> Path:
    """A cache, or a sweep that has its own."""
    for folder in (place, place / "cache"):
        if any((folder / name).is_dir() for name in ("users", "features")):
            return folder.absolute()
    raise InputError(f"{place} is not a cache; give the folder that --cache named, or a sweep's folder.")


def holdings(cache: Path) -> list[Holding]:
    users: dict[Path, dict[str, None]] = {}
    contents: dict[Path, str] = {}
    for user in users_of(cache):
        for folder, what in user.stores(cache):
            users.setdefault(folder, {})[f"{user.folder} ({user.owner})" if user.owner else str(user.folder)] = None
            contents[folder] = what
    found = []
    for kind, plain in KINDS.items():
        for folder in sorted(path for path in (cache / kind).glob("*") if re.fullmatch("[0-9a-f]{24}", path.name)):
            store, sizes = ArrayStore(folder), [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
            counts = store.count(), len(sizes), sum(sizes)
            is_old = any(store.single_files())
            found.append(Holding(folder, contents.get(folder, plain), *counts, list(users.get(folder, ())), is_old))
    return found


def remove(holding: Holding) -> None:
    shutil.rmtree(holding.folder)
