"""The ways to fit a head, as planning and the report see them. `mil/fitting.py` has the function that fits each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from uwfmil.core.messages import counted, metric_title
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss


class Solver(ABC):
    """A way to fit a head. The rest of uwfmil asks it these questions, and never which one it is."""

    name: ClassVar[str]
    phrase: ClassVar[str]  # "The heads were fitted by ..."
    held_out_phrase: ClassVar[str]  # the examples that its decision rule is fitted to
    uses_gpu: ClassVar[bool]
    uses_gradients: ClassVar[bool]  # without them, only the last linear layer can be fitted
    ignored_settings: ClassVar[tuple[str, ...]] = ()  # of [head]

    @abstractmethod
    def loss(self, target: Target) -> Loss: ...

    def calibrates(self, target: Target, asked: bool) -> bool:
        """Whether a temperature is fitted. `asked` is head.calibrate."""
        return asked

    @property
    @abstractmethod
    def fits_probabilities(self) -> bool:
        """Whether its outputs can be something other than logits, to which probabilities are then fitted."""

    @abstractmethod
    def _fitting_sentence(self, settings: Any, target: Target, leaving_out: str) -> str: ...

    def methods_sentences(self, settings: Any, target: Target, leaving_out: str) -> str:
        """How a head with these HeadSettings was fitted. `leaving_out` is like "leaving out one patient at a time"."""
        fitting = self._fitting_sentence(settings, target, leaving_out)
        return f"{fitting} {self.decision_sentences(settings, target)}".strip()

    def decision_sentences(self, settings: Any, target: Target) -> str:
        """How the head's outputs became probabilities and a label."""
        sentences = []
        if settings.fellow_eye:
            sentences.append(
                f"Where {self.held_out_phrase} showed a gain, an eye's output was blended with that of the fellow eye "
                "of the same visit."
            )
        if target.has_classes and self.calibrates(target, settings.calibrate):
            sentences.append(f"Probabilities were temperature-scaled on {self.held_out_phrase}.")
        sentences.append(target.decision_sentence(self.loss(target), self.held_out_phrase))
        return " ".join(sentences).strip()


@dataclass(frozen=True)
class GradientDescent(Solver):
    """Training by Adam, stopped early on the validation set."""

    ordinal: bool

    name = "gradient"
    phrase = "gradient descent"
    held_out_phrase = "the validation set"
    uses_gpu = True
    uses_gradients = True

    def loss(self, target: Target) -> Loss:
        return target.loss(ordinal=self.ordinal)

    @property
    def fits_probabilities(self) -> bool:
        return self.ordinal

    def _fitting_sentence(self, settings: Any, target: Target, leaving_out: str) -> str:
        loss = self.loss(target).phrase
        if settings.class_weights and target.has_classes:
            loss = f"class-weighted {loss}"
        bags = "one bag" if settings.batch_size == 1 else counted(settings.batch_size, "bag")
        return (
            "The head, ending in layer normalisation and a linear layer, was trained with Adam (learning rate "
            f"{settings.learning_rate:g}, {bags} a step, instance dropout {settings.dropout:g}) on {loss} for at most "
            f"{settings.epochs} epochs, stopping after {settings.patience} without a better validation "
            f"{metric_title(target.primary)}; only the best epoch was tested."
        )


class RidgeRegression(Solver):
    """Least squares with a penalty, solved in closed form by NumPy."""

    name = "ridge"
    phrase = "ridge regression"
    held_out_phrase = "those left-out predictions"
    uses_gpu = False
    uses_gradients = False
    ignored_settings = ("width", "dropout", "learning_rate", "batch_size", "class_weights", "epochs", "patience")

    def loss(self, target: Target) -> Loss:
        return target.least_squares_loss()

    def calibrates(self, target: Target, asked: bool) -> bool:
        """Regression on one-hot labels gives no probabilities until it is calibrated."""
        return asked or self.loss(target).gives_logits

    @property
    def fits_probabilities(self) -> bool:
        return True

    def _fitting_sentence(self, settings: Any, target: Target, leaving_out: str) -> str:
        return target.linear_fit_sentence(leaving_out)


class Selection(RidgeRegression):
    """Ridge regression on those blocks of features that do best on held-out patients."""

    name = "select"

    def _fitting_sentence(self, settings: Any, target: Target, leaving_out: str) -> str:
        return (
            "Each head chose its poolings, depths and views in turn, on the training and validation sets alone: an "
            "option replaced the default where it lowered a ridge regression's squared error by more than two "
            f"standard errors, {leaving_out}. The chosen blocks of features were weighted alike. "
            f"{target.linear_fit_sentence(leaving_out)}"
        )


# By the value of head.objective.
SOLVERS: dict[str, Solver] = {
    "classes": GradientDescent(ordinal=False),
    "ordinal": GradientDescent(ordinal=True),
    "ridge": RidgeRegression(),
    "select": Selection(),
}
