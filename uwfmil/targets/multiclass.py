"""Three or more classes in no order."""

from typing import Self

from uwfmil.core.arrays import Array
from uwfmil.stats.metrics import Scored
from uwfmil.targets.labels import Cells, class_names
from uwfmil.targets.one_class import OneClass, wrong_count


class Multiclass(OneClass):
    """A target such as a diagnosis, whose classes are not ranked."""

    task = "multiclass"
    metrics = ("auroc", "accuracy", "f1", "kappa", "precision", "recall")

    @classmethod
    def of(cls, cells: Cells) -> Self:
        classes = class_names(cells, on_a_scale=False)
        if len(classes) == 2:
            raise wrong_count(cls.task, classes)
        return cls(classes)

    @property
    def evidence_for(self) -> str:
        return "the likeliest class"

    def evidence_subject(self, probabilities: Array) -> str:
        return self.classes[probabilities.argmax()]

    def evidence_weights(self, outputs: int, probabilities: Array) -> Array:
        """A softmax ignores what the logits have in common."""
        weights = super().evidence_weights(outputs, probabilities)
        return weights - weights.mean()

    def kinds_of_mistake(self, scored: Scored) -> dict[str, Array]:
        """By the true class alone, since to miss one class is to call another falsely."""
        return {f"{name} missed": answers.cells()["fn"] for name, answers in self.questions(scored).items()}
