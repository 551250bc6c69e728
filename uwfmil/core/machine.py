"""What this process may use: cores, GPUs and number formats. Imports torch only when it must."""

import ctypes
import os
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError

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


def no_gpu() -> InputError:
    return InputError("A GPU was asked for, and torch sees none here; pass --device cpu, or see `uwfmil doctor`.")


def resolve_device(asked: str) -> "torch.device":
    import torch

    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise no_gpu()
    # cuDNN would otherwise round fp32 convolutions to TF32, and fp32 is the setting that means exact.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def has_bf16(device: "torch.device") -> bool:
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def resolve_precision(asked: str, device: "torch.device") -> str:
    """For encoding. It never picks fp16, which overflows in some ViTs."""
    if asked != "auto":
        return asked
    return "bf16" if has_bf16(device) else "fp32"
