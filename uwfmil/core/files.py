"""Files that appear whole or not at all, and carry the version of their format."""

import errno
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from uwfmil.core.errors import InputError
from uwfmil.core.version import FORMATS

Json = dict[str, Any]

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MAX_EMPTY_SECONDS = 3  # a file that stays empty for longer was abandoned by its writer
DRAFT_NAME = re.compile(r"\.[0-9a-f]{12}\.part")
MAX_NAME_LENGTH = 60


class DamagedFile(InputError):
    """A file of ours is cut short, or cannot be parsed. Running the command that made it mends it."""


# Writing


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yields a draft path to write, which is then renamed to `path`. So two writers of one file are harmless.

    A `durable` file is flushed to the disk first, so that it also survives the loss of its node.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        with naming_full_folder(path.parent):
            yield draft
            if durable:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Deletes the drafts that killed writers have left. Only for a folder that has one writer."""
    for path in folder.glob(".*.part"):
        if DRAFT_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    with atomic_write(path, durable=durable) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_once(path: Path, text: str) -> str:
    """Writes the file unless it exists, and returns what it holds. This works on NFS, and needs no hard links."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + MAX_EMPTY_SECONDS
    while True:
        with suppress(FileExistsError), naming_full_folder(path.parent), path.open("x") as file:
            file.write(text)
        content = path.read_text()
        if content:
            return content
        # Another process has created it, and has yet to write.
        time.sleep(0.05)
        if time.monotonic() > deadline and not path.read_text():
            path.unlink(missing_ok=True)


def file_name(text: str) -> str:
    """A user's text as one harmless part of a path. Different texts can give the same name."""
    cleaned = re.sub(r"[^\w.+-]+", "_", text).strip("._-")
    return cleaned[-MAX_NAME_LENGTH:].lstrip("._-") or "_"


# JSON with the name and version of its format. `kind` is a name in FORMATS.


def versioned(kind: str, content: Json) -> Json:
    return {"format": kind, "version": FORMATS[kind], **content}


def check_version(kind: str, version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMATS[kind]:
        raise InputError(
            f"{path} is in {kind} format {version}, and this uwfmil reads up to {FORMATS[kind]}; upgrade uwfmil."
        )


def check_format(kind: str, content: object, path: Path) -> Json:
    if not isinstance(content, dict) or content.get("format") != kind:
        raise InputError(f"{path} is not a uwfmil {kind} file; check the path.")
    check_version(kind, content.get("version"), path)
    return content


def write_json(path: Path, content: Json, kind: str = "state") -> None:
    write_text(path, json.dumps(versioned(kind, content)))


def read_json(path: Path, kind: str = "state") -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise DamagedFile(f"{path} is damaged; run the command that made it again.") from None
    return check_format(kind, content, path)


def read_json_if_there(path: Path) -> Json:
    """Empty if the file is lost or damaged. A crash can leave an empty file, which says no more than a lost one."""
    try:
        return read_json(path)
    except (FileNotFoundError, DamagedFile):
        return {}


# Folders that a group shares, such as a lab's cache. They must stay writable by all, whatever each member's umask.


def share(path: Path) -> None:
    """Gives a new file or folder to the group, if its parent folder is one that a group may write in."""
    parent = path.parent.stat()
    is_group_folder = parent.st_mode & stat.S_IWGRP and not parent.st_mode & stat.S_IWOTH
    if not is_group_folder:
        return
    rights = stat.S_IRGRP | stat.S_IWGRP
    if path.is_dir():
        rights |= stat.S_IXGRP | stat.S_ISGID
    with suppress(PermissionError):  # another member made it first, or we are not a member
        os.chown(path, -1, parent.st_gid)
        path.chmod(path.stat().st_mode | rights)


def make_shared(folder: Path) -> None:
    """Like `mkdir -p`, with each new folder shared."""
    if not folder.is_dir():
        make_shared(folder.parent)
        folder.mkdir(exist_ok=True)
        share(folder)


def write_shared_json(path: Path, content: Json) -> None:
    make_shared(path.parent)
    write_json(path, content)
    share(path)


# Folders that may not exist yet


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def require_possible_folder(folder: Path, flag: str) -> None:
    """Refuses one that a file stands in the way of. `flag` is the one that named it."""
    nearest = _nearest_existing(folder)
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed; move it, or choose another {flag}.")


# Disk space


def free_bytes(folder: Path) -> int:
    """On the disk that has this folder, or would have it."""
    return shutil.disk_usage(_nearest_existing(folder.absolute())).free


def require_space(folder: Path, needed: float, remedy: str) -> None:
    free = free_bytes(folder)
    if needed > free:
        raise InputError(f"{folder} needs about {decimal(round(needed))} and has {decimal(free)} free; {remedy}.")


@contextmanager
def naming_full_folder(folder: Path) -> Iterator[None]:
    """Puts the folder in a full disk's error. That names no file, and the user must know where to make room."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            error.filename = str(folder)
        raise


def disk_full_message(error: OSError) -> str:
    message = str(error.strerror)
    if error.filename:
        message += f" in {error.filename}"
    if error.errno == errno.EDQUOT:
        message += "; a quota can count files as well as bytes"
    return f"{message}. Free some (see `uwfmil cache`), and run the command again."
