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
from uwfmil.core.machine import cores, gpu_fault, gpu_names, has_fast_bf16, resolve_precision
from uwfmil.core.messages import Finding
from uwfmil.core.version import code_version
from uwfmil.encoders.pinning import pin
from uwfmil.features.cache import named_cache
from uwfmil.workflows.hardware import Hardware
from uwfmil.workflows.launch import Launch
from uwfmil.workflows.stages import STEPS
from uwfmil.workflows.sweep.definition import resolve_study
from uwfmil.workflows.sweep.study_file import STUDY_FILE
from uwfmil.workflows.trial.plan import run_trial

# For each optional extra: a module that it installs, and what it is for.
EXTRAS = {
    "hf": ("transformers", "hf: encoders"),
    "dicom": ("libjpeg", "lossless-JPEG and JPEG-LS DICOM"),
    "h5": ("h5py", "export --format h5"),
    "onnx": ("onnxscript", "bundle --out model.onnx"),
}
MIN_FREE_BYTES = 15e9


def examine(profile: Path | None) -> Iterator[Finding]:
    yield from _versions_and_cpu()
    yield _gpus()
    yield _slurm()
    yield _profile(profile)
    yield from _weights()
    yield from _disks()
    yield from _extras()


def try_gpu(profile: Path | None, slurm: bool, hardware: Hardware) -> Iterable[Finding]:
    """Runs each fast path against its plain form; or, if `hardware` asks for ranks, tries those. Here or in a job."""
    if slurm or hardware.is_given:
        return run_trial(hardware, Launch(slurm=slurm, wait=True, profile=profile))
    if not gpu_names():
        raise InputError("There is no GPU here; on a login node, add --slurm to try one in a job.")
    from uwfmil.workflows.trial.paths import try_paths

    return try_paths("cuda")


def _versions_and_cpu() -> Iterator[Finding]:
    import torch

    versions = f"uwfmil {code_version()}, Python {platform.python_version()}, torch {torch.__version__}"
    yield Finding(True, "Versions", versions)
    precision = resolve_precision("auto", torch.device("cpu"))
    yield Finding(True, "CPU", f"{cores()} cores, on which the precision `auto` is {precision}")


def _gpus() -> Finding:
    import torch

    fault = gpu_fault()
    if fault:
        return Finding(False, "GPUs", fault)
    if not torch.cuda.is_available():
        advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA"
        return Finding(False, "GPUs", f"none, which is normal on a login node; on a GPU machine, {advice}")
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    bf16 = "with bf16" if has_fast_bf16(torch.device("cuda")) else "without bf16"
    return Finding(True, "GPUs", f"{names}, {bf16}")


def _slurm() -> Finding:
    try:
        scheduler.require_slurm()
        partitions = ", ".join(scheduler.partitions())
        max_array_size = scheduler.max_array_size()
    except (InputError, scheduler.NoAnswer) as error:
        return Finding(False, "Slurm", str(error))
    return Finding(True, "Slurm", f"arrays of up to {max_array_size:,}; partitions: {partitions}")


def _profile(path: Path | None) -> Finding:
    if path is None and not PROFILE_FILE.exists():
        return Finding(True, "Profile", "none, so the cluster's defaults apply; `uwfmil init` writes one")
    try:
        load_profile(path, STEPS)
    except InputError as error:
        return Finding(False, "Profile", str(error))
    return Finding(True, "Profile", f"{path or PROFILE_FILE} is valid")


def _disks() -> Iterator[Finding]:
    """This folder's, and the shared cache's if there is one."""
    folders = [Path.cwd(), named_cache(None) or Path.cwd()]
    for folder in dict.fromkeys(folders):
        free = free_bytes(folder)
        text = f"{decimal(free)} free in {folder}; a sweep caches about 1.2 MB an image (see --cache)"
        yield Finding(free > MIN_FREE_BYTES, "Disk", text)


def _extras() -> Iterator[Finding]:
    for extra, (module, purpose) in EXTRAS.items():
        if find_spec(module):
            yield Finding(True, f"Extra {extra}", purpose)
        else:
            yield Finding(False, f"Extra {extra}", f"for {purpose}, run `{install_command(extra)}`")


def _weights() -> Iterator[Finding]:
    """Fetches the study's encoders, so that compute nodes need no network."""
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
