"""Versions: of the package, of its source, of each stored format and of each stage's results."""

import hashlib
from functools import cache
from importlib import resources
from pathlib import Path

__version__ = "0.1.0"

# Raise a format's number when its layout changes, and read the older ones through migrations/.
FORMATS = {"study": 1, "profile": 1, "shards": 2, "checkpoint": 3, "encoder": 2, "model": 3, "state": 2}

# Raise a stage's number when a fix changes its results: it is part of that stage's keys.
# "decode" is in task keys alone: each file is hashed again, and only those whose `content_hash` changed are redone.
REVISIONS = {"decode": 2, "prepare": 1, "split": 2, "encode": 1, "head": 1, "calibration": 2, "shard": 1}


PACKAGE = Path(__file__).parents[1]
VERSION_FILE = "snapshot.txt"  # only the copy that queued jobs run has one


@cache
def code_version() -> str:
    """The version with a hash of the source, since an editable install changes without a new version number."""
    if not PACKAGE.is_dir():  # this is the zipped copy that a Slurm job runs
        return resources.files("uwfmil").joinpath(VERSION_FILE).read_text()
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:10]}"
