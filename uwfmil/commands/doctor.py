"""`uwfmil doctor`: what works on this machine, and how to mend the rest."""

import platform
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from rich.filesize import decimal

from uwfmil.cluster import scheduler
from uwfmil.cluster.profile import PROFILE_FILE, load_profile
from uwfmil.core.errors import InputError, install_command
from uwfmil.core.files import free_bytes
from uwfmil.core.machine import cores, gpu_fault, gpu_names, has_bf16, resolve_precision
from uwfmil.core.messages import Finding
from uwfmil.core.version import code_version
from uwfmil.encoders.pinning import pin
from uwfmil.features.cache import named_cache
from uwfmil.workflows.stages import STEPS
from uwfmil.workflows.sweep.definition import STUDY_FILE, resolve_study
from uwfmil.workflows.trial.plan import trial_in_a_job

EXTRAS = {
    "hf": ("transformers", "hf: encoders"),
    "dicom": ("libjpeg", "lossless-JPEG and JPEG-LS DICOM"),
    "h5": ("h5py", "export --format h5"),
}


def examine(profile: Path | None) -> Iterator[Finding]:
    yield from _compute()
    yield from _slurm(profile)
    yield from _weights()
    for folder in dict.fromkeys((Path.cwd(), named_cache(None) or Path.cwd())):
        room = f"{decimal(free := free_bytes(folder))} free in {folder}"
        yield Finding(free > 15e9, "Disk", f"{room}; a sweep caches about 1.2 MB an image (see --cache)")
    for extra, (module, purpose) in EXTRAS.items():
        found, remedy = find_spec(module) is not None, f"for {purpose}, run `{install_command(extra)}`"
        yield Finding(found, f"Extra {extra}", purpose if found else remedy)


def try_gpu(profile: Path | None, slurm: bool) -> Iterable[Finding]:
    if slurm:
        return trial_in_a_job(profile)
    from uwfmil.workflows.trial.paths import try_paths

    if not gpu_names():
        raise InputError("There is no GPU here; on a login node, add --slurm to try one in a job.")
    return try_paths("cuda")


def _compute() -> Iterator[Finding]:
    import torch

    versions = f"uwfmil {code_version()}, Python {platform.python_version()}, torch {torch.__version__}"
    yield Finding(True, "Versions", versions)
    yield Finding(True, "CPU", f"{cores()} cores, faster in {resolve_precision('auto', torch.device('cpu'))}")
    if fault := gpu_fault():
        yield Finding(False, "GPUs", fault)
    elif torch.cuda.is_available():
        names = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
        yield Finding(True, "GPUs", f"{names}, {'with' if has_bf16(torch.device('cuda')) else 'without'} bf16")
    else:
        cause = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA"
        yield Finding(False, "GPUs", f"none, which is usual on a login node; on a GPU machine, {cause}")


def _slurm(profile: Path | None) -> Iterator[Finding]:
    try:
        scheduler.require_slurm()
        partitions = ", ".join(scheduler.partitions())
        yield Finding(True, "Slurm", f"arrays of up to {scheduler.max_array_size():,}; partitions: {partitions}")
    except (InputError, scheduler.NoAnswer) as error:
        yield Finding(False, "Slurm", str(error))
    try:
        load_profile(profile, STEPS)
        path, none = profile or PROFILE_FILE, "none, so the cluster's defaults apply; `uwfmil init` writes one"
        yield Finding(True, "Profile", f"{path} is valid" if path.exists() else none)
    except InputError as error:
        yield Finding(False, "Profile", str(error))


def _weights() -> Iterator[Finding]:
    if not STUDY_FILE.exists():
        yield Finding(True, "Weights", f"there is no {STUDY_FILE} here, so none to check")
        return
    try:
        encoders = resolve_study(None, {}, {}).encoders
    except InputError as error:
        yield Finding(False, "Study", str(error))
        return
    for name, wanted in encoders.items():
        try:
            yield Finding(True, "Weights", f"{name} has been fetched or found ({pin(wanted).sha256[:12]})")
        except InputError as error:
            yield Finding(False, "Weights", str(error))
