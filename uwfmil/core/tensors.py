"""Moves the state of modules and optimisers to and from plain arrays, so nothing is pickled."""

from collections.abc import Mapping

import torch

from uwfmil.core.arrays import Array


def to_arrays(tensors: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, Array]:
    return {prefix + name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, Array], prefix: str = "") -> dict[str, torch.Tensor]:
    return {
        name.removeprefix(prefix): torch.from_numpy(array.copy())
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def optimiser_arrays(optimiser: torch.optim.Optimizer) -> dict[str, Array]:
    state = optimiser.state_dict()["state"]
    flat = {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}
    return to_arrays(flat, "optimiser.")


def restore_optimiser(optimiser: torch.optim.Optimizer, arrays: Mapping[str, Array]) -> None:
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in to_tensors(arrays, "optimiser.").items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value
    optimiser.load_state_dict({"state": state, "param_groups": optimiser.state_dict()["param_groups"]})
