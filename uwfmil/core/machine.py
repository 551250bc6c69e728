"""What this process may use: cores, GPUs and number formats. Imports torch only when it must."""

import ctypes
import os
import platform
import sys
import timeit
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, first_line

if TYPE_CHECKING:
    import torch


def cores() -> int:
    """The allocation's cores; os.cpu_count() is the whole node's."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, *(int(os.environ.get(name, allowed)) for name in ("SLURM_CPUS_PER_TASK", "UWFMIL_CORES")))


def reuse_freed_memory() -> None:
    """glibc returns each large tensor to the kernel and faults the next one in, which can be a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 256 << 20)
        libc.mallopt(trim_threshold, 512 << 20)


def gpu_names() -> list[str]:
    """The usable GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    # Without the driver's device file there are none, and the planner is spared importing torch.
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")):
        return []
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def no_gpu_error() -> InputError:
    return InputError("A GPU was asked for, and torch sees none here; pass --device cpu, or see `uwfmil doctor`.")


def gpu_fault() -> str:
    """Why a GPU that is here cannot be used. Only running a kernel shows that one can."""
    import torch

    if not torch.cuda.is_available():
        cause = "the driver is too old for it, or cannot start" if torch.cuda.device_count() else ""
    else:
        try:
            cause = "" if torch.ones(2, device="cuda").sum().item() == 2 else "it gives wrong answers"
        except RuntimeError as error:
            cause = first_line(error)
            if "no kernel image" not in cause and "driver" not in cause:
                return f"There is a GPU here that cannot be used ({cause}); see nvidia-smi, or pass --device cpu."
    return cause and (
        f"There is a GPU here that torch {torch.__version__} cannot use ({cause}); install torch's cu126 build, "
        "which runs on older cards and drivers (cu118, up to torch 2.7, for a CUDA 11 driver), or pass --device cpu."
    )


def resolve_device(asked: str) -> "torch.device":
    import torch

    if asked != "cpu" and (fault := gpu_fault()):
        raise InputError(fault)
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise no_gpu_error()
    # cuDNN would otherwise round fp32 convolutions to TF32, and fp32 is the setting that means exact.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def has_bf16(device: "torch.device") -> bool:
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def _cpu_gains_from_bf16() -> bool:
    """The flag does not say: a Xeon with it and no AMX is slower in bf16. A near tie goes to fp32."""
    import torch

    def seconds(dtype: torch.dtype) -> float:
        x, weight = torch.ones(400, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype)
        return min(timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=1, repeat=20))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy node, threads would time their waiting for each other
    try:
        return seconds(torch.float32) > 1.2 * seconds(torch.bfloat16)
    finally:
        torch.set_num_threads(threads)


def resolve_precision(asked: str, device: "torch.device") -> str:
    """For encoding. It never picks fp16, which overflows in some ViTs."""
    if asked != "auto":
        return asked
    return "bf16" if has_bf16(device) and (device.type == "cuda" or _cpu_gains_from_bf16()) else "fp32"
