"""What this process may use: cores, GPUs and number formats. Imports torch only when it must."""

import ctypes
import gc
import os
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, first_line

if TYPE_CHECKING:
    import torch

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's
CPU_INFO = Path("/proc/cpuinfo")


def cores() -> int:
    """The cores that this process was given. os.cpu_count() is the whole node's."""
    count = os.cpu_count() or 1
    if sys.platform == "linux":
        count = len(os.sched_getaffinity(0))
    for variable in ("SLURM_CPUS_PER_TASK", "UWFMIL_CORES"):
        if variable in os.environ:
            count = min(count, int(os.environ[variable]))
    return count


def reuse_freed_memory() -> None:
    """Makes malloc keep large freed blocks.

    glibc otherwise returns each large tensor to the kernel and faults the next one in, which can be a third of a step.
    """
    _set_malloc(largest_block=256 << 20, most_kept=512 << 20)


def keep_all_freed_memory() -> None:
    """For steps that each free gigabytes, and take them again at once."""
    _set_malloc(largest_block=1 << 30, most_kept=-1)


def _set_malloc(largest_block: int, most_kept: int) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    m_trim_threshold = -1  # from malloc.h
    m_mmap_threshold = -3
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_threshold, largest_block)
    libc.mallopt(m_trim_threshold, most_kept)


def collect_garbage_less_often() -> None:
    """A plan and torch's modules are very many small objects that all stay alive.

    Searching them for cycles takes a sixth of the time to plan, and a fifth of a worker's time to start.
    """
    gc.set_threshold(20_000)


def gpu_names() -> list[str]:
    """The usable GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    # Without a driver's device file there are none, and the planner is spared importing torch.
    if not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return []
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def no_gpu_error() -> InputError:
    return InputError("A GPU was asked for, and torch sees none here; pass --device cpu, or see `uwfmil doctor`.")


def gpu_fault() -> str:
    """Why the GPU here cannot be used. Empty if it works, or there is none. Only running a kernel shows that."""
    import torch

    if not torch.cuda.is_available():
        if torch.cuda.device_count():
            return _wrong_build_message("the driver is too old for it, or cannot start")
        return ""
    try:
        total = torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        cause = first_line(error)
        if "no kernel image" in cause or "driver" in cause:
            return _wrong_build_message(cause)
        return f"There is a GPU here that cannot be used ({cause}); see nvidia-smi, or pass --device cpu."
    if total != 2:
        return _wrong_build_message("it gives wrong answers")
    return ""


def _wrong_build_message(cause: str) -> str:
    import torch

    return (
        f"There is a GPU here that torch {torch.__version__} cannot use ({cause}); install torch's cu126 build, "
        "which runs on older cards and drivers (cu118, up to torch 2.7, for a CUDA 11 driver), or pass --device cpu."
    )


def resolve_device(requested: str) -> "torch.device":
    """For auto, cpu or cuda. A broken GPU is an error even under auto, and never a silent fall to the CPU."""
    import torch

    if requested == "cpu":
        return torch.device("cpu")
    fault = gpu_fault()
    if fault:
        raise InputError(fault)
    if not torch.cuda.is_available():
        if requested == "auto":
            return torch.device("cpu")
        raise no_gpu_error()
    # cuDNN would otherwise round fp32 convolutions to TF32, and fp32 is the setting that means exact.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def has_fast_bf16(device: "torch.device") -> bool:
    """From what the device is, and never from timing it: a busy machine must not change a study's numbers."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper() != "DEFAULT":
        return False  # torch's kernels are being kept from the CPU's newer instructions
    if torch.cpu._is_amx_tile_supported():
        return torch.cpu._init_amx()  # false where the kernel does not allow it
    # A Xeon that has these instructions and no AMX is slower in bf16 than in fp32.
    return torch.cpu._is_avx512_bf16_supported() and _is_amd()


def _is_amd() -> bool:
    return CPU_INFO.exists() and "AuthenticAMD" in CPU_INFO.read_text()


def resolve_precision(requested: str, device: "torch.device") -> str:
    """The precision to encode in. Auto is never fp16, which overflows in some ViTs."""
    if requested != "auto":
        return requested
    return "bf16" if has_fast_bf16(device) else "fp32"
