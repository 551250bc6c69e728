"""Starts the UMAP program: interpreted for a few points, and otherwise compiled once for each user."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import WorkError
from uwfmil.core.keys import key_of
from uwfmil.report.projection import program

MAX_INTERPRETED_POINTS = 100  # in all. Python takes about as long over these as numba takes to compile
COMPILED_MARK = "compiled"


def project(sets: list[Array]) -> list[Array]:
    """Each set of vectors in two dimensions."""
    sets = [np.asarray(vectors, np.float32) for vectors in sets]
    is_compiled = sum(map(len, sets)) > MAX_INTERPRETED_POINTS
    with _compiled_code_folder() as folder:
        ran = subprocess.run(
            _command(), input=program.pack(sets), capture_output=True, env=_environment(folder, is_compiled)
        )
        if ran.returncode:
            lines = ran.stderr.decode(errors="replace").splitlines() or [f"status {ran.returncode}"]
            raise WorkError(f"umap-learn failed with {lines[-1]}")
        if is_compiled:
            (folder / COMPILED_MARK).touch()
    return program.unpack(ran.stdout)


@contextmanager
def compiling_meanwhile(points: int) -> Iterator[None]:
    """Compiles in the background during the block, if a picture of so many points will need it."""
    if points <= MAX_INTERPRETED_POINTS:
        yield
        return
    with _compiled_code_folder() as folder, tempfile.TemporaryFile() as example:
        if (folder / COMPILED_MARK).exists():
            yield
            return
        example.write(program.pack([np.random.default_rng(0).random((40, 8), np.float32)]))
        example.seek(0)
        compiler = subprocess.Popen(
            _command(),
            stdin=example,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # the picture's own attempt will say what is wrong
            env=_environment(folder, is_compiled=True),
        )
        try:
            yield
        finally:
            compiler.kill()  # numba keeps each function as it is finished, so little is lost
            compiler.wait()


def _command() -> list[str]:
    return [sys.executable, "-m", program.__name__]


def _environment(folder: Path, is_compiled: bool) -> dict[str, str]:
    return {**os.environ, "NUMBA_CACHE_DIR": str(folder), "NUMBA_DISABLE_JIT": str(int(not is_compiled))}


@contextmanager
def _compiled_code_folder() -> Iterator[Path]:
    """Apart from numba's usual one, where another program would take our serial functions for parallel ones."""
    user_cache = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    versions = key_of(sys.version, sys.prefix, version("numba"), version("umap-learn"))
    folder = Path(user_cache, "uwfmil", f"umap-{versions[:10]}")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:  # as in a read-only container
        yield Path(scratch)
