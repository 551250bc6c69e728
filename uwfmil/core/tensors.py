"""Moves the state of modules and optimisers to and from plain arrays, so nothing is pickled."""

from collections.abc import Mapping

import torch

from uwfmil.core.arrays import Array

OPTIMISER_PREFIX = "optimiser."


def to_arrays(tensors: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, Array]:
    """Copies on the CPU, with the prefix before each name."""
    return {prefix + name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, Array], prefix: str = "") -> dict[str, torch.Tensor]:
    """Copies of the arrays whose names have the prefix, which is taken off."""
    return {
        name.removeprefix(prefix): torch.from_numpy(array.copy())
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def optimiser_arrays(optimiser: torch.optim.Optimizer) -> dict[str, Array]:
    """Named like optimiser.3.exp_avg, where 3 is the parameter's index."""
    tensors = {}
    for index, parameter_state in optimiser.state_dict()["state"].items():
        for name, tensor in parameter_state.items():
            tensors[f"{index}.{name}"] = tensor
    return to_arrays(tensors, OPTIMISER_PREFIX)


def restore_optimiser(optimiser: torch.optim.Optimizer, arrays: Mapping[str, Array]) -> None:
    """Restores its moments and step counts. It keeps its own settings, such as the learning rate."""
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, stored in to_tensors(arrays, OPTIMISER_PREFIX).items():
        index, name = key.split(".")
        tensor = stored
        if stored.ndim == 4:  # a fused step goes through memory in order, so a channels-last weight needs such moments
            parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
            tensor = torch.empty_like(parameters[int(index)]).copy_(stored)
        state.setdefault(int(index), {})[name] = tensor
    optimiser.load_state_dict({"state": state, "param_groups": optimiser.state_dict()["param_groups"]})
