"""AdamW, with no decay on norms and biases, and the encoder apart where it has a rate of its own."""

from typing import Any

import torch

from uwfmil.pretrain.pretext import Pretext


def make_optimiser(pretext: Pretext) -> torch.optim.AdamW:
    how = pretext.how
    has_own_rate = how.encoder_rate != 1 or how.frozen_share > 0
    apart = set(pretext.encoder.parameters()) if has_own_rate else set()
    trained = [parameter for parameter in pretext.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {
            "params": [each for each in trained if (each in apart, each.ndim > 1) == (is_encoder, decays)],
            "weight_decay": how.weight_decay if decays else 0.0,
            "is_encoder": is_encoder,
        }
        for is_encoder in (False, True)
        for decays in (True, False)
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, how.learning_rate, betas=pretext.betas, fused=True)
