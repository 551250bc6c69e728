"""Lists image files, and finds the file that a table's cell means."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path

from uwfmil.core.errors import InputError, listed
from uwfmil.imaging.pixels import is_dicom

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm", ".dicom")
LITTER = ("thumbs.db", "desktop.ini", "dicomdir", "__macosx", "@eadir")
# Pictures in these formats are listed, to be rejected by name and not passed over in silence.
UNSUPPORTED_SUFFIXES = (".bmp", ".gif", ".webp", ".heic", ".jp2")
OUTPUT_MARK = ".uwfmil-output"


def make_picture_folder(folder: Path) -> None:
    """A new folder for our own pictures, marked so that it is never read as a class of images."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OUTPUT_MARK).touch()


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def _is_image(folder: str, name: str) -> bool:
    suffix = name[name.rfind(".") :].lower() if "." in name else ""
    if suffix in IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES:
        return True
    if suffix[1:].isalpha():
        return False
    # DICOM exports are often named by their UID, or IM000001.
    return is_dicom(Path(folder, name))


def list_images(root: Path, *, deep: bool = True) -> list[str]:
    """Relative paths, sorted. Links to folders are followed, since cohorts are often assembled from them."""
    found: list[str] = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_unreadable):
        if OUTPUT_MARK in names and Path(folder) != root:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if deep and not is_litter(name) and not _loops(Path(folder, name))]
        prefix = "" if Path(folder) == root else Path(folder).relative_to(root).as_posix() + "/"
        found += [prefix + name for name in names if not is_litter(name) and _is_image(folder, name)]
    return sorted(found)


def _unreadable(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be read ({error.strerror}); check its permissions.")


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.resolve() == above.resolve() for above in folder.parents)


def without_suffix(name: str) -> str:
    return name[: name.rfind(".")] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _comparable(name: str) -> str:
    # macOS stores accents decomposed, and Windows ignores case.
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Resolves names written on another machine, or with no folder or extension."""

    def __init__(self, root: Path, *, any_extension: bool = False) -> None:
        self.root, self.any_extension = root, any_extension

    @cached_property
    def files(self) -> list[str]:
        return list_images(self.root)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in self.files:
            name = _comparable(file.rpartition("/")[2])
            for key in {name, without_suffix(name)}:
                index.setdefault(key, []).append(file)
        return index

    def find(self, written: str, where: str) -> str | None:
        """The path relative to the root (or an absolute one outside it), or None."""
        name = os.path.normpath(written.replace("\\", "/"))
        if os.path.isfile(f"{self.root}/{name}" if name[0] != "/" else name):  # noqa: PTH113 (pathlib is slow)
            return name.removeprefix(f"{self.root}/")
        *folders, base = _comparable(name).split("/")
        matches = [file for file in self._by_name.get(base, []) if _folders_agree(folders, file)]
        if not matches and self.any_extension:
            matches = self.namesakes(written)
        if len(matches) > 1:
            raise InputError(f"{where}: {written} could be {listed(matches, 3)}; give its folder and extension.")
        return matches[0] if matches else None

    def namesakes(self, written: str) -> list[str]:
        """The files that differ from it in their extension alone."""
        *folders, base = _comparable(os.path.normpath(written.replace("\\", "/"))).split("/")
        return [file for file in self._by_name.get(without_suffix(base), []) if _folders_agree(folders, file)]


def _folders_agree(written: list[str], file: str) -> bool:
    """One path must end with the other: p1/left.jpg is never taken for p2/left.jpg."""
    found = _comparable(file).split("/")[:-1]
    return all(one == other for one, other in zip(reversed(written), reversed(found), strict=False))
