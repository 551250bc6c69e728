"""Keeps a folder that a group may write in that way, whatever each member's umask."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def share(path: Path) -> None:
    """Gives a new file or folder the group, and the group's rights, of the folder that it is in."""
    above = path.parent.stat()
    if above.st_mode & stat.S_IWGRP and not above.st_mode & stat.S_IWOTH:
        rights = stat.S_IRWXG | stat.S_ISGID if path.is_dir() else stat.S_IRGRP | stat.S_IWGRP
        with suppress(PermissionError):  # another member made it first, or we are not one
            os.chown(path, -1, above.st_gid)
            path.chmod(path.stat().st_mode | rights)


def make_shared(folder: Path) -> None:
    if not folder.is_dir():
        make_shared(folder.parent)
        folder.mkdir(exist_ok=True)
        share(folder)
