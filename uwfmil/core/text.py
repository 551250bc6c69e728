"""Users' text files."""

import io
from pathlib import Path


def read_text(path: Path) -> str:
    """As UTF-8, or as Excel and Notepad also save it: UTF-16 with its mark, or Windows-1252."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return io.StringIO(text, newline=None).read()
