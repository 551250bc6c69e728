"""The command that looks after a cache."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from uwfmil.cli.printing import text_table
from uwfmil.core.messages import say

if TYPE_CHECKING:
    from uwfmil.commands.cache import StoreSummary


def cache(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A cache (default: runs/sweep/cache).")] = None,
    prune: Annotated[bool, Option("--prune", help="Remove what no study uses.")] = False,
) -> None:
    """Show what a cache holds, and who uses it.

    uwfmil cache /scratch/uwfmil-cache --prune
    """
    from rich.filesize import decimal

    from uwfmil.commands.cache import find_cache, list_stores, remove_store
    from uwfmil.features.cache import DEFAULT_CACHE, named_cache

    stores = list_stores(find_cache(named_cache(folder) or DEFAULT_CACHE))
    header = ["Folder", "Holds", "Used by", "Images", "Files", "Size"]
    print(text_table(header, [_table_row(store) for store in stores], labels=3), flush=True)

    unused = [store for store in stores if store.is_unused]
    if not unused:
        say("There is nothing to prune.")
        return
    size = decimal(sum(store.size for store in unused))
    if not prune:
        say(f"No study uses {size} of this; --prune removes that.")
        return

    say(f"This will remove {size}, which no study uses:")
    for store in unused:
        say(f"  {store.folder}")
    if sys.stdin.isatty() and not typer.confirm("Remove it?", err=True):
        return
    for store in unused:
        remove_store(store)
    say(f"Removed {size}.")


def _table_row(store: "StoreSummary") -> list[str]:
    from rich.filesize import decimal

    if store.users:
        users = ", ".join(store.users)
    elif store.is_unused:
        users = "nothing"
    else:
        users = "not known, so it is kept"
    folder = f"{store.folder.parent.name}/{store.folder.name[:8]}"
    return [folder, store.contents, users, f"{store.images:,}", f"{len(store.files):,}", decimal(store.size)]
