"""Reads the text files that users write: tables, studies and profiles."""

import codecs
from pathlib import Path

from uwfmil.core.errors import InputError


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 that starts with its byte order mark.

    Other encodings are refused. Nothing in a file says which code page it is in, and a wrong guess garbles labels.
    """
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        text = path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError:
        raise _wrong_encoding(path) from None
    if "\0" in text:  # binary data, UTF-32, or UTF-16 with no mark
        raise _wrong_encoding(path)
    return text


def _wrong_encoding(path: Path) -> InputError:
    return InputError(
        f"{path} is not UTF-8 or UTF-16 text; save it again with the encoding UTF-8. "
        'In Excel, that is the file type "CSV UTF-8".'
    )
