"""The losses of proportional hazards. An output is a log hazard ratio."""

from typing import TYPE_CHECKING

from uwfmil.stats.survival.likelihood import MAX_RISK_GAP, RiskSets
from uwfmil.targets.losses import Loss

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPONENT = 4.0  # above this output the hazard goes on as a straight line, so one bag cannot wreck the weights


class FullLikelihood(Loss):
    """The negative log likelihood, with the baseline hazard held at the training set's (LeBlanc and Crowley, 1992).

    Unlike Cox's, it scores each example alone, so it suits a batch of any size, with or without an event.
    `wanted` is [examples, 2]: the event, and the baseline's cumulative hazard at the example's time.
    """

    gives_logits = False

    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        risks = outputs[..., 0]
        events, exposures = wanted.unbind(dim=-1)
        capped = risks.clamp(max=MAX_EXPONENT)
        hazard_ratios = capped.exp() * (1 + risks - capped)
        return weights[..., 0] * (exposures * hazard_ratios - events * risks)


class PartialLikelihood(Loss):
    """Cox's negative log partial likelihood. It compares examples, so the batch must be the whole training set.

    `wanted` is [examples, 2]: the time and the event. A censored example has no term of its own.
    """

    gives_logits = False

    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        import torch

        sets = RiskSets(wanted.cpu().numpy())
        time_of, events, time_of_event, share_gone = (
            torch.from_numpy(values).to(outputs.device)
            for values in (sets.time_of, sets.events, sets.time_of_event, sets.share_gone)
        )
        risks = outputs[:, 0].double()
        risks = (risks - risks.max().detach()).clamp(min=-MAX_RISK_GAP)
        hazards = risks.exp()
        by_time = hazards.new_zeros(len(sets.times))
        followed = by_time.index_add(0, time_of, hazards).flip(0).cumsum(0).flip(0)
        tied = by_time.index_add(0, time_of_event, hazards[events])
        at_risk = followed[time_of_event] - share_gone * tied[time_of_event]
        losses = torch.zeros_like(risks).index_add(0, events, at_risk.log() - risks[events])
        return weights[:, 0] * losses.to(outputs.dtype)
