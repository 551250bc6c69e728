"""Attention-MIL studies of ultra-widefield retinal images.

The names in `__all__` and the command line are the public interface. Every subpackage is private.
"""

from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.version import __version__

if TYPE_CHECKING:
    from uwfmil.study.api import Model, Results, load_model, load_results, run_study

__all__ = ["InputError", "Model", "Results", "WorkError", "__version__", "load_model", "load_results", "run_study"]


def __getattr__(name: str) -> object:
    # On first use, so that the command line does not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'uwfmil' has no attribute {name!r}")
    from uwfmil.study import api

    return getattr(api, name)
