"""The program that runs umap-learn. It reads sets of vectors on standard input, and writes their points.

It changes how numba compiles, which is why it is never imported into a user's own Python.
"""

import io
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array

NEIGHBOURS = 15
EPOCHS = 200  # umap-learn's own number for a large set


def compile_only_what_runs() -> None:
    """Must come before umap is imported.

    numba compiles a function at its definition if it declares its types, so importing umap and pynndescent compiles
    for over a minute, and none of that is run here. Without the types, it compiles a function at its first call.
    """
    import numba

    njit: Any = numba.njit

    def lazy_njit(function_or_types: Any = None, **options: Any) -> Callable[..., Any]:
        # A seeded UMAP runs on one thread, and parallel loops take several times as long to compile.
        decorate = njit(**options | {"parallel": False, "cache": True})
        is_function = isinstance(function_or_types, type(lazy_njit))
        return decorate(function_or_types) if is_function else decorate

    numba.njit = lazy_njit  # type: ignore[assignment]


def umap_points(vectors: Array) -> Array:
    """[examples, width] to [examples, 2]."""
    from sklearn.neighbors import NearestNeighbors
    from umap import UMAP

    # These neighbours are exact. umap-learn would compile a search, or call Python for each pair of a small set.
    neighbours = min(NEIGHBOURS, len(vectors) // 2)
    distances, indices = NearestNeighbors(n_neighbors=neighbours).fit(vectors).kneighbors(vectors)
    umap = UMAP(
        n_neighbors=neighbours,
        precomputed_knn=(indices, distances.astype(np.float32)),
        force_approximation_algorithm=True,  # without which it sets aside the neighbours of a small set
        n_epochs=EPOCHS,
        init="pca",
        random_state=0,
        n_jobs=1,
    )
    return umap.fit_transform(vectors)


def pack(arrays: list[Array]) -> bytes:
    packed = io.BytesIO()
    np.savez(packed, *arrays)
    return packed.getvalue()


def unpack(packed: bytes) -> list[Array]:
    return list(np.load(io.BytesIO(packed)).values())


def main() -> None:
    sets = unpack(sys.stdin.buffer.read())
    warnings.simplefilter("ignore")
    compile_only_what_runs()
    sys.stdout.buffer.write(pack([umap_points(vectors) for vectors in sets]))


if __name__ == "__main__":
    main()
