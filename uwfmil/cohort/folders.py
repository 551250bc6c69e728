"""Lists the image files under a folder, and finds the file that a table's cell means."""

import os
import re
import unicodedata
from functools import cached_property
from pathlib import Path

from uwfmil.core.errors import InputError, listed
from uwfmil.imaging.pixels import looks_like_image

# Splits are drawn from names without these suffixes, so adding one here would change users' folds.
COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm", ".dicom")
# The decoder cannot read all of these. They are listed all the same, so that it rejects them by name.
IMAGE_SUFFIXES = (
    *COMMON_SUFFIXES,
    *(".jfif", ".jpe", ".jif", ".jfi", ".pjpeg", ".pjp", ".dic", ".ima"),
    *(".bmp", ".dib", ".gif", ".webp", ".heic", ".heif", ".avif", ".jp2", ".j2k", ".jpf", ".jpx", ".jxl", ".jls"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".psd", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
    *(".e2e", ".fda", ".fds"),  # the cameras' own formats
)
# Files that often lie beside images, one for each. Opening them all to look would be slow.
_SIDECAR_SUFFIXES = (".txt", ".csv", ".json", ".xml", ".npy", ".safetensors", ".pt")
# How files start in formats that the decoder does not read: GIF, JPEG 2000, JPEG XL, HEIC, AVIF and PPM.
_OTHER_IMAGE_START = re.compile(
    rb"GIF8[79]a|\x00{3}\x0c(jP  |JXL )|\xff\x4f\xff\x51|.{4}ftyp(hei[cx]|mif1|avif)|P[56]\n[\d#]", re.DOTALL
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "dicomdir", "__macosx", "@eadir")
OUTPUT_MARK = ".uwfmil-output"


def make_picture_folder(folder: Path) -> None:
    """Makes a folder for our own pictures, marked so that it is never read as a class of images."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OUTPUT_MARK).touch()


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def without_suffix(name: str, suffixes: tuple[str, ...] = COMMON_SUFFIXES) -> str:
    if name.lower().endswith(suffixes):
        return name[: name.rfind(".")]
    return name


def list_images(root: Path, *, deep: bool = True) -> list[str]:
    """Relative paths, sorted. Links to folders are followed, since cohorts are often assembled from them."""
    found: list[str] = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_refuse_unreadable):
        is_root = Path(folder) == root
        if OUTPUT_MARK in names and not is_root:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if deep and _is_worth_entering(Path(folder, name))]
        prefix = "" if is_root else Path(folder).relative_to(root).as_posix() + "/"
        found += [prefix + name for name in names if _is_image(folder, name)]
    return sorted(found)


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be read ({error.strerror}); check its permissions.")


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _is_worth_entering(folder: Path) -> bool:
    if _is_system_file(folder.name):
        return False
    is_loop = folder.is_symlink() and any(folder.resolve() == above.resolve() for above in folder.parents)
    return not is_loop


def _is_image(folder: str, name: str) -> bool:
    """By its suffix, or else by its first bytes: exports are often named by a UID, or IM000001."""
    if _is_system_file(name):
        return False
    if has_image_suffix(name):
        return True
    path = Path(folder, name)
    if name.lower().endswith(_SIDECAR_SUFFIXES) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return looks_like_image(path) or bool(_OTHER_IMAGE_START.match(file.read(16)))
    except PermissionError:  # someone else's file, with nothing in its name to say that it is an image
        return False


class Finder:
    """Finds the files that a table names, even with another machine's path, or with no folder or extension."""

    def __init__(self, root: Path, *, any_extension: bool = False) -> None:
        self.root = root
        self.any_extension = any_extension

    def find(self, written: str, where: str) -> str | None:
        """The file's path relative to the root, or its absolute path if it is outside. None if there is none."""
        name = os.path.normpath(written.replace("\\", "/"))
        path = name if name.startswith("/") else f"{self.root}/{name}"
        if os.path.isfile(path):  # noqa: PTH113 (pathlib is slow, and this is asked of every row)
            return name.removeprefix(f"{self.root}/")
        folders, base = _folders_and_base(written)
        matches = self._matches(folders, base)
        if not matches and self.any_extension:
            matches = self.namesakes(written)
        if len(matches) > 1:
            raise InputError(f"{where}: {written} could be {listed(matches, 3)}; give its folder and extension.")
        return matches[0] if matches else None

    def namesakes(self, written: str) -> list[str]:
        """The files that differ from it in their extension alone."""
        folders, base = _folders_and_base(written)
        return self._matches(folders, without_suffix(base, IMAGE_SUFFIXES))

    def _matches(self, folders: list[str], base: str) -> list[str]:
        files = self._by_name.get(base) or self._by_number.get(_number_in(base), [])
        return [file for file in files if _folders_agree(folders, file)]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Each file under its name, with and without the suffix."""
        index: dict[str, list[str]] = {}
        for file in list_images(self.root):
            name = _comparable(file.rpartition("/")[2])
            for key in {name, without_suffix(name, IMAGE_SUFFIXES)}:
                index.setdefault(key, []).append(file)
        return index

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        """A spreadsheet turns the id 007 into 7, and pandas into 7.0, while the file is still 007.png."""
        index: dict[str, list[str]] = {}
        for name, files in self._by_name.items():
            if name.isdecimal():
                index.setdefault(_number_in(name), []).extend(files)
        return index


def _number_in(name: str) -> str:
    """A whole number in its shortest spelling. Empty for any other name."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else ""


def _comparable(name: str) -> str:
    # macOS stores accents decomposed, and Windows ignores case.
    return unicodedata.normalize("NFC", name).casefold()


def _folders_and_base(written: str) -> tuple[list[str], str]:
    *folders, base = _comparable(os.path.normpath(written.replace("\\", "/"))).split("/")
    return folders, base


def _folders_agree(written: list[str], file: str) -> bool:
    """One path must end with the other: p1/left.jpg is never taken for p2/left.jpg."""
    found = _comparable(file).split("/")[:-1]
    return all(one == other for one, other in zip(reversed(written), reversed(found), strict=False))
