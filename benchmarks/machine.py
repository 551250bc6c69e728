"""The machine's matrix rate, which bounds every other stage."""

from collections.abc import Iterator

import torch

from benchmarks.timing import Row, Setup, seconds
from uwfmil.core.machine import cores, resolve_device


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, on torch's present number of threads."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / seconds(lambda: matrix @ matrix)


def share_of_rate(operations: float, elapsed: float, device: torch.device, dtype: torch.dtype) -> str:
    return f"{operations / elapsed / matrix_rate(device, dtype):.0%} of the matrix rate"


def measure(setup: Setup) -> Iterator[Row]:
    device = resolve_device(setup.device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{cores()} cores"
    for dtype in (torch.float32, torch.bfloat16):
        yield Row(
            f"Matrix rate, {str(dtype).removeprefix('torch.')}, {name}", matrix_rate(device, dtype) / 1e9, "GFLOP/s"
        )
