"""A speed-up of a pass: torch.compile. It needs a compiler at run time, which many nodes lack.

The planner calls `compile_fault`, so torch is imported only inside the functions.
"""

from typing import TYPE_CHECKING, Any

from uwfmil.core.errors import WorkError
from uwfmil.core.messages import say
from uwfmil.pretrain.settings import Pretraining

if TYPE_CHECKING:
    from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums
    from uwfmil.pretrain.ranks import Ranks

MAX_LOSS_ERROR = 0.02  # relative


class CompiledModel:
    """A compiled model, whose first loss is checked against the eager model's."""

    def __init__(self, model: Any, eager: "Pretext") -> None:
        import torch

        self.compiled = torch.compile(model)
        self.eager = eager
        self.is_checked = False

    def __call__(self, batch: "Batch", replay: None = None) -> "Sums":
        sums = self.compiled(batch, replay)
        if not self.is_checked:
            self._check(sums, batch)
        return sums

    def _check(self, sums: "Sums", batch: "Batch") -> None:
        import torch

        with torch.no_grad():
            agrees = torch.allclose(sums["loss"], self.eager(batch)["loss"], rtol=MAX_LOSS_ERROR, equal_nan=True)
        if not agrees:
            raise WorkError("The compiled model does not give the plain one's loss; resume with --set compile=false.")
        self.is_checked = True


def should_compile(settings: Pretraining, ranks: "Ranks") -> bool:
    """A job that has waited in the queue does not fail for want of a compiler: all its ranks go on without."""
    if not settings.compile:
        return False
    fault = compile_fault(str(ranks.device))
    if fault:
        say(f"Warning: torch.compile does not work on this node, so the run goes on without it: {fault}")
    return not ranks.on_any_rank(bool(fault))


def compile_fault(device: str) -> str:
    """Why torch.compile does not work here, or nothing."""
    import torch

    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        first_paragraph = str(error).strip().split("\n\n")[0]
        return " ".join(first_paragraph.split())[:200]
    return ""
