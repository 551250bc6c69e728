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
EMPTY_SECONDS = 3  # a file that stays empty for this long was not finished by its writer


@contextmanager
def naming_full_folder(folder: Path) -> Iterator[None]:
    """A failed write names no file, and the user must know where to make room."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            error.filename = str(folder)
        raise


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yields a private path that becomes `path` by rename, so two writers of one file are harmless."""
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
    """What killed writers have left. Only for a folder that has one writer."""
    for draft in folder.glob(".*.part"):
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    with atomic_write(path, durable=durable) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_once(path: Path, text: str) -> str:
    """The first writer wins, on NFS too, and with no need of hard links. Returns what the file holds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + EMPTY_SECONDS
    while True:
        with suppress(FileExistsError), naming_full_folder(path.parent), path.open("x") as file:
            file.write(text)
        if found := path.read_text():
            return found
        time.sleep(0.05)
        if time.monotonic() > deadline and not path.read_text():
            path.unlink(missing_ok=True)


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


class DamagedFile(InputError):
    pass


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


def write_shared_json(path: Path, content: Json) -> None:
    make_shared(path.parent)
    write_json(path, content)
    share(path)


def read_json(path: Path, kind: str = "state") -> Json:
    try:
        return check_format(kind, json.loads(path.read_bytes()), path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise DamagedFile(f"{path} is damaged; run the command that made it again.") from None


def read_json_if_there(path: Path) -> Json:
    """A crash can leave a file empty, which says no more than a lost one."""
    try:
        return read_json(path)
    except (FileNotFoundError, DamagedFile):
        return {}


def free_bytes(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def require_space(folder: Path, needed: float, remedy: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise InputError(f"{folder} needs about {decimal(round(needed))} and has {decimal(free)} free; {remedy}.")


def file_name(text: str) -> str:
    """Users' text as one harmless part of a path. Different texts can give the same name."""
    return re.sub(r"[^\w.+-]+", "_", text).strip("._-")[-60:].lstrip("._-") or "_"


def disk_full_message(error: OSError) -> str:
    quota = "; a quota can count files as well as bytes" if error.errno == errno.EDQUOT else ""
    place = f" in {error.filename}" if error.filename else ""
    return f"{error.strerror}{place}{quota}. Free some (see `uwfmil cache`), and run the command again."
