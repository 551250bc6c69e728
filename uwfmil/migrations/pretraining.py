"""Older pretrain runs and shard sets."""

from uwfmil.core.files import Json


def step_inputs(inputs: Json) -> Json:
    """The stored inputs of a pretrain or shard step. Up to release c35ff6e, its settings were under `how`."""
    return {"settings" if name == "how" else name: value for name, value in inputs.items()}
