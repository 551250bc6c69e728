"""A run's outputs file as release 8465f5d wrote it: test predictions and attention, and nothing else of today's."""

from pathlib import Path

from safetensors import safe_open


def has_array(outputs: Path, name: str) -> bool:
    with safe_open(outputs, "numpy") as file:
        return name in file.keys()  # noqa: SIM118  # a safetensors file is no dict


def has_held_out(outputs: Path) -> bool:
    """Whether the file has the run's predictions on its validation examples. The first release kept none."""
    return has_array(outputs, "held_places")
