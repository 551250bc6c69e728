"""`uwfmil doctor`: what works on this machine, and how to mend the rest."""

import os
import platform
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster import scheduler
from uwfmil.cluster.profile import DEFAULT_FILE, load_profile
from uwfmil.core.errors import InputError
from uwfmil.core.files import free_bytes, in_units
from uwfmil.core.machine import cores, has_bf16
from uwfmil.core.version import code_version
from uwfmil.models.weights import pin
from uwfmil.study import definition

EXTRAS = {
    "hf": ("transformers", "hf: encoders"),
    "umap": ("umap", "the report's UMAP"),
    "dicom": ("libjpeg", "lossless-JPEG and JPEG-LS DICOM"),
    "h5": ("h5py", "export --format h5"),
}


class Finding(NamedTuple):
    works: bool
    subject: str
    text: str


def examine(profile: Path | None) -> Iterator[Finding]:
    yield from _compute()
    yield from _slurm(profile)
    yield from _weights()
    for folder in dict.fromkeys((Path.cwd(), Path(os.environ.get("UWFMIL_CACHE") or Path.cwd()))):
        free = free_bytes(folder)
        yield Finding(
            free > 15e9,
            "Disk",
            f"{in_units(free)} free in {folder}; a sweep caches about 1.2 MB an image (see --cache)",
        )
    for extra, (module, purpose) in EXTRAS.items():
        found = find_spec(module) is not None
        yield Finding(
            found,
            f"Extra {extra}",
            purpose if found else f"for {purpose}, run `pip install '.[{extra}]'` in the checkout",
        )


def _compute() -> Iterator[Finding]:
    import torch

    yield Finding(
        True, "Versions", f"uwfmil {code_version()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    yield Finding(True, "CPU", f"{cores()} cores, {'with' if has_bf16(torch.device('cpu')) else 'without'} bf16")
    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        yield Finding(
            True, "GPUs", f"{', '.join(names)}, {'with' if has_bf16(torch.device('cuda')) else 'without'} bf16"
        )
    else:
        cause = (
            "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch was built without CUDA"
        )
        yield Finding(False, "GPUs", f"none, which is usual on a login node; on a GPU machine, {cause}")


def _slurm(profile: Path | None) -> Iterator[Finding]:
    try:
        scheduler.require_slurm()
        yield Finding(
            True,
            "Slurm",
            f"arrays of up to {scheduler.max_array_size():,}; partitions: {', '.join(scheduler.partitions())}",
        )
    except (InputError, scheduler.NoAnswer) as error:
        yield Finding(False, "Slurm", str(error))
    try:
        load_profile(profile)
        found = profile or DEFAULT_FILE.exists()
        yield Finding(
            True,
            "Profile",
            f"{profile or DEFAULT_FILE} is valid"
            if found
            else "none, so the cluster's defaults apply; `uwfmil init` writes one",
        )
    except InputError as error:
        yield Finding(False, "Profile", str(error))


def _weights() -> Iterator[Finding]:
    if not definition.DEFAULT_FILE.exists():
        yield Finding(True, "Weights", f"there is no {definition.DEFAULT_FILE} here, so none to check")
        return
    try:
        encoders = definition.define(None, {}, {}).encoders
    except InputError as error:
        yield Finding(False, "Study", str(error))
        return
    for name, wanted in encoders.items():
        try:
            yield Finding(True, "Weights", f"{name} is on this machine ({pin(wanted).sha256[:12]})")
        except InputError as error:
            yield Finding(False, "Weights", str(error))
