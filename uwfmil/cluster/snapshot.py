"""A copy of the source for queued jobs to run, so that an edit or an upgrade does not reach them."""

import zipfile
from pathlib import Path

from uwfmil.core.files import atomic_write
from uwfmil.core.version import PACKAGE, VERSION_FILE


def snapshot_path(state: Path, code: str) -> Path:
    return state / "code" / f"{code}.zip"


def take_snapshot(state: Path, code: str) -> None:
    """One file, since quotas count them."""
    if zipfile.is_zipfile(path := snapshot_path(state, code)):
        return
    with (
        atomic_write(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for file in sorted(PACKAGE.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(PACKAGE.parent))
        archive.writestr(f"{PACKAGE.name}/{VERSION_FILE}", code)
