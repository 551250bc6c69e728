"""The command that looks after a cache."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from uwfmil.cli.printing import text_table
from uwfmil.core.messages import say

if TYPE_CHECKING:
    from uwfmil.commands.cache import Holding


def cache(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A cache (default: runs/sweep/cache).")] = None,
    prune: Annotated[bool, Option("--prune", help="Remove what no study uses.")] = False,
) -> None:
    """Show what a cache holds, and who uses it.

    uwfmil cache /scratch/uwfmil-cache --prune
    """
    from rich.filesize import decimal

    from uwfmil.commands.cache import find_cache, holdings, remove
    from uwfmil.features.cache import DEFAULT_CACHE, named_cache

    place = find_cache(named_cache(folder) or DEFAULT_CACHE)
    held = holdings(place)
    rows = [
        [
            f"{h.folder.parent.name}/{h.folder.name[:8]}",
            h.what,
            _users(h),
            f"{h.images:,}",
            f"{h.files:,}",
            decimal(h.size),
        ]
        for h in held
    ]
    print(text_table(["Folder", "Holds", "Used by", "Images", "Files", "Size"], rows, labels=3), flush=True)
    unused = [holding for holding in held if holding.is_unused]
    size = decimal(sum(holding.size for holding in unused))
    if not (unused and prune):
        say(f"No study uses {size} of this; --prune removes that." if unused else "There is nothing to prune.")
        return
    say("\n".join([f"This will remove {size}, which no study uses:", *(f"  {each.folder}" for each in unused)]))
    if not sys.stdin.isatty() or typer.confirm("Remove it?", err=True):
        for holding in unused:
            remove(holding)
        say(f"Removed {size}.")


def _users(holding: "Holding") -> str:
    return ", ".join(holding.users) or ("nothing" if holding.is_unused else "not known, so it is kept")
