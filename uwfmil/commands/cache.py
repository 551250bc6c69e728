"""`uwfmil cache`: what a cache holds, who uses it, and removing what nobody does."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.errors import InputError
from uwfmil.features.packs import is_pack_name
from uwfmil.features.store import ArrayStore
from uwfmil.migrations import cache_layout
from uwfmil.workflows.sweep.cache_users import users_of

# By folder, for a store that no study describes.
CONTENTS = {"prepared": "images", "features": "features", "outputs": "a model's outputs, from predict"}


class StoreSummary(NamedTuple):
    """One store in a cache: what it holds, and the studies that use it."""

    folder: Path
    contents: str
    images: int
    files: list[Path]  # those that uwfmil wrote
    size: int  # in bytes
    users: list[str]
    may_have_other_users: bool  # it is from a release that kept no list of them

    @property
    def is_unused(self) -> bool:
        return not self.users and not self.may_have_other_users


def find_cache(given: Path) -> Path:
    """`given` is a cache, or a sweep that has its own."""
    for folder in (given, given / "cache"):
        if any((folder / part).is_dir() for part in ("users", "features", "outputs")):
            return folder.absolute()
    raise InputError(f"{given} is not a cache; give the folder that --cache named, or a sweep's folder.")


def list_stores(cache: Path) -> list[StoreSummary]:
    users: dict[Path, list[str]] = {}
    descriptions: dict[Path, str] = {}
    for user in users_of(cache):
        for folder, description in user.stores(cache).items():
            users.setdefault(folder, []).append(user.name)
            descriptions[folder] = description

    summaries = []
    for kind, contents in CONTENTS.items():
        for folder in sorted((cache / kind).glob("*")):
            if not re.fullmatch("[0-9a-f]{24}", folder.name):
                continue
            store = ArrayStore(folder)
            old_files = cache_layout.entry_files(folder)
            files = [pack for pack in store.packs() if is_pack_name(pack.name)] + old_files
            if not files:
                continue
            summary = StoreSummary(
                folder=folder,
                contents=descriptions.get(folder, contents),
                images=store.count(),
                files=files,
                size=sum(file.stat().st_size for file in files),
                users=users.get(folder, []),
                may_have_other_users=bool(old_files),
            )
            summaries.append(summary)
    return summaries


def remove_store(store: StoreSummary) -> None:
    """Anything else that someone has put in its folder stays, and so then does the folder."""
    for file in store.files:
        file.unlink(missing_ok=True)
    with suppress(OSError):
        store.folder.rmdir()
