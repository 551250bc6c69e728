"""Attention-MIL studies of ultra-widefield retinal images.

The names in `__all__` and the command line are the public interface. Every subpackage is private.
"""

import importlib
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.version import __version__

if TYPE_CHECKING:
    from uwfmil.api import Model, Results, load_model, load_results, run_study

__all__ = ["InputError", "Model", "Results", "WorkError", "__version__", "load_model", "load_results", "run_study"]


def __getattr__(name: str) -> object:
    # On first use, so that the command line does not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'uwfmil' has no attribute {name!r}")
    return getattr(importlib.import_module("uwfmil.api"), name)
