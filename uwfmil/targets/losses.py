"""The losses that targets are trained on. Planning loads this file, so it imports torch only where it must."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from uwfmil.core.arrays import Array

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Loss(ABC):
    """What a model's outputs are trained towards, and what a miss costs."""

    outputs: int  # how many numbers the model gives for an example
    wanted: Callable[[Array], Array]  # from labels to the outputs that are wanted: [examples, outputs]
    phrase: str  # as the report's Methods names it

    gives_logits: ClassVar[bool]  # if not, an output is a score on the label's own scale

    @abstractmethod
    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        """Each example's loss, [examples].

        `outputs` and `wanted` are [examples, outputs]. `weights` is that too, or [examples, 1].
        The weight multiplies the loss: torch's own weighted mean would cancel it in a batch of one.
        """


class SoftmaxCrossEntropy(Loss):
    """The loss for one class out of several."""

    gives_logits = True

    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        log_likelihood = (wanted * outputs.log_softmax(dim=-1)).sum(dim=-1)
        return -weights[..., 0] * log_likelihood


class BinaryCrossEntropy(Loss):
    """The loss for outputs that each answer yes or no."""

    gives_logits = True

    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        losses = binary_cross_entropy_with_logits(outputs, wanted, reduction="none")
        return (weights * losses).sum(dim=-1)


class SquaredError(Loss):
    """The loss for a number, or for a grade that is treated as one."""

    gives_logits = False

    def __call__(self, outputs: "Tensor", wanted: "Tensor", weights: "Tensor") -> "Tensor":
        return (weights * (outputs - wanted).square()).sum(dim=-1) / 2
