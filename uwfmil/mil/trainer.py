"""The training loop: AdamW, the best epoch on the validation set, and checkpoints that resume exactly."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.backoff import MemoryBackoff
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.iterables import chunks
from uwfmil.core.messages import metric_title, say
from uwfmil.core.tensors import optimiser_arrays, restore_optimiser, to_arrays
from uwfmil.encoders.whole import WholeNetwork
from uwfmil.migrations.head_checkpoints import upgrade_head_checkpoint
from uwfmil.mil import cpu_tuning
from uwfmil.mil.examples import Bag, BagSource, drop_tiles
from uwfmil.mil.learning_rates import encoder_rates, parameter_groups, share_of_peak
from uwfmil.mil.model import MilModel, count_tiles
from uwfmil.mil.problem import Checkpointing, Fitted, HeldOut, Problem

if TYPE_CHECKING:
    from accelerate import Accelerator

# An epoch is taken in windows of this many examples, and can be saved after any of them. A window's random numbers
# come from the seed, the epoch and its own number, so a checkpoint needs no generator's state.
WINDOW = 64
MAX_GRADIENT_NORM = 1.0  # where the whole encoder trains


@dataclass
class FitProgress:
    """How far training has come."""

    epoch: int = 0  # how many are finished
    window: int = 0  # and how many windows of the next
    best_epoch: int = 0  # counted from 1
    history: list[dict[str, float]] = field(default_factory=list)  # a line for each epoch


class Trainer:
    """Fits a model by gradient descent. Read `fit`, then `train_epoch`, `train_window` and `train_step`.

    A head, alone or with a ViT's last blocks, trains as in the paper: at a constant rate, with no weight decay.
    A whole encoder also gets augmentation, warm-up and decay, weight decay and clipped gradients.
    """

    def __init__(self, model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> None:
        self.model = model
        self.bags = bags
        self.problem = problem
        self.checkpointing = checkpointing
        self.settings = problem.method.head
        self.steps_in_window = math.ceil(WINDOW / self.settings.batch_size)
        self.loss = self.settings.solver.loss(problem.target)
        self.weights_of = problem.target.loss_weights(problem.train.labels) if self.settings.class_weights else None

        self.whole_encoder = model.tail if isinstance(model.tail, WholeNetwork) else None
        self.about = self._about_tuning()
        self.groups = parameter_groups(model, problem.method)
        self.parameters: list[nn.Parameter] = [each for group in self.groups for each in group["params"]]
        # All that training changes in the model: the parameters, and then any batch norms' statistics.
        self.state: list[Tensor] = [*self.parameters, *(model.tail.statistics() if model.tail else [])]
        self.loss_scaler: torch.amp.GradScaler | None = None  # in fp16
        self.optimiser = self.make_optimiser()
        self.backoff = MemoryBackoff("fine-tuning", sys.maxsize)
        if self.whole_encoder and model.device.type == "cpu":
            cpu_tuning.speed_up(self.whole_encoder)
            self.backoff.max_tiles = cpu_tuning.tiles_that_fit(self.whole_encoder)

        self.progress = FitProgress()
        self.epoch_loss = torch.zeros((), device=model.device)
        self.best_state = [tensor.detach().clone() for tensor in self.state]
        self.saved_at = time.monotonic()

    def _about_tuning(self) -> Json:
        """What Methods needs, and only the network could settle."""
        if not self.whole_encoder:
            return {}
        rates = encoder_rates(self.problem.method.finetune, self.whole_encoder)
        return {"tuning": {**rates._asdict(), "input_size": self.whole_encoder.network.size}}

    def make_optimiser(self) -> Any:
        self.accelerator = _accelerator_for(self.model)
        self.loss_scaler = self.accelerator.scaler
        return self.accelerator.prepare(torch.optim.AdamW(self.groups, fused=True))

    def fit(self) -> Fitted:
        """Trains until the validation score stops improving, and leaves the best epoch's weights in the model."""
        self.restore()
        while not self._is_finished():
            train_loss = self.train_epoch()
            self._keep_if_best(train_loss)
        _copy(self.best_state, into=self.state)

        train, val = self.problem.train, self.problem.val
        outputs = self.validation_outputs()
        decision = self.problem.target.decide(outputs, val.labels, self.loss, self.settings.calibrate)
        held_out = HeldOut(len(train.rows) + np.arange(len(val.rows)), outputs, val.labels)
        about = {"best_epoch": self.progress.best_epoch, "history": self.progress.history, **self.about}
        return Fitted(decision, held_out, about)

    def train_epoch(self) -> float:
        """Takes what is left of the epoch. Returns its mean loss."""
        rows, labels = self.problem.train
        progress = self.progress
        order = np.random.default_rng([self.problem.seed, progress.epoch]).permutation(len(rows))
        size = self.settings.batch_size * self.steps_in_window
        for start in range(progress.window * size, len(order), size):
            window = order[start : start + size]
            rng = np.random.default_rng([self.problem.seed, progress.epoch, 1 + progress.window])
            self.epoch_loss += self.train_window(rows[window], labels[window], rng)
            progress.window += 1
            self._save_if_due()

        mean_loss = self.epoch_loss.item() / len(rows)
        if not math.isfinite(mean_loss):
            raise WorkError(f"The loss is not finite in epoch {progress.epoch + 1}; lower the learning rate.")
        progress.epoch += 1
        progress.window = 0
        self.epoch_loss.zero_()
        return mean_loss

    def train_window(self, rows: Array, labels: Array, rng: np.random.Generator) -> Tensor:
        """Takes a step for each batch of these examples. Returns the sum of their losses."""
        size = self.settings.batch_size
        if self.whole_encoder:
            torch.manual_seed(rng.integers(2**63))  # for any dropout of its own
        bags = (drop_tiles(bag, self.settings.dropout, rng) for bag in self.bags.read(rows))
        wanted, weights = self.loss_inputs(labels)
        batches = zip(chunks(bags, size), wanted.split(size), weights.split(size), strict=True)
        losses = []
        with self.model.in_training():
            for number, (batch, *loss_inputs) in enumerate(batches):
                self._set_learning_rates(number)
                losses.append(self.train_step(self.bags.augmented(batch, rng), *loss_inputs))
        return torch.cat(losses).sum()

    def train_step(self, bags: Sequence[Bag], wanted: Tensor, weights: Tensor) -> Tensor:
        """One step of AdamW on one batch. Returns each bag's loss.

        For one bag of frozen features, `fast_head/steps.py` takes this same step in its stead.
        """

        def forward_and_backward(tiles_at_once: int) -> Tensor:
            self.optimiser.zero_grad()
            outputs = self.model(bags, tiles_at_once).outputs  # [bags, outputs]
            losses = self.loss(outputs, wanted, weights)  # [bags]
            self.accelerator.backward(losses.mean())
            return losses.detach()

        # If the GPU runs out of memory, the pass is tried again with fewer tiles at a time.
        losses = self.backoff.run(forward_and_backward, count_tiles(bags))
        if self.whole_encoder:
            self.accelerator.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.optimiser.step()
        return losses

    def _set_learning_rates(self, step_in_window: int) -> None:
        """They follow from the progress alone, so the schedule has no state to save."""
        if not self.whole_encoder:
            return
        in_epoch = math.ceil(len(self.problem.train.rows) / self.settings.batch_size)
        step = self.progress.epoch * in_epoch + self.progress.window * self.steps_in_window + step_in_window
        share = share_of_peak(step, self.settings.epochs * in_epoch, self.problem.method.finetune.warmup)
        for group in self.optimiser.param_groups:
            group["lr"] = share * group["peak_lr"]

    def loss_inputs(self, labels: Array) -> tuple[Tensor, Tensor]:
        """The outputs that are wanted for these labels, and the weights of their losses."""
        weights = self.weights_of(labels) if self.weights_of else np.ones((len(labels), 1))
        to_device = partial(_as_tensor, device=self.model.device)
        return to_device(self.loss.wanted(labels)), to_device(weights)

    def validation_outputs(self) -> Array:
        return self.model.outputs(self.model.head_inputs(self.bags.read(self.problem.val.rows)))

    def _outputs_to_compare_epochs(self) -> Array:
        """A whole encoder takes the bags in batches and without flips, or validating would cost a third of training."""
        if not self.whole_encoder:
            return self.validation_outputs()
        with self.whole_encoder.without_flips():
            bags = self.bags.read(self.problem.val.rows)
            return self.model.outputs(self.model.head_inputs(bags, together=self.settings.batch_size))

    def _is_finished(self) -> bool:
        epochs_since_best = self.progress.epoch - self.progress.best_epoch
        return self.progress.epoch >= self.settings.epochs or epochs_since_best >= self.settings.patience

    def _keep_if_best(self, train_loss: float) -> None:
        target = self.problem.target
        labels = self.problem.val.labels
        outputs = self._outputs_to_compare_epochs()
        decision = target.decide(outputs, labels, self.loss, calibrate=False)
        score = target.score(decision.scored(outputs, labels))[target.primary]
        self.progress.history.append({"epoch": self.progress.epoch, "train_loss": train_loss, "val_score": score})
        if self._beats_the_best(score):
            self.progress.best_epoch = self.progress.epoch
            _copy(self.state, into=self.best_state)
        if self.whole_encoder:  # its epochs take minutes
            title = metric_title(target.primary)
            say(f"Epoch {self.progress.epoch} of {self.settings.epochs}: loss {train_loss:.3f}, {title} {score:.3f}.")

    def _beats_the_best(self, score: float) -> bool:
        if not self.progress.best_epoch:
            return True
        best = self.progress.history[self.progress.best_epoch - 1]["val_score"]
        if self.whole_encoder and score == best:
            return True  # a small validation set can be perfect before the warm-up has ended
        if self.problem.target.higher_is_better(self.problem.target.primary):
            return score > best
        return score < best

    def _save_if_due(self) -> None:
        must_stop = self.checkpointing.stop.requested  # read once: a signal can come at any moment
        if must_stop or time.monotonic() - self.saved_at >= self.checkpointing.seconds:
            self.save()
        if must_stop:
            self.checkpointing.stop.check()

    def _saved_tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, but for the optimiser's state."""
        tensors = {"epoch_loss": self.epoch_loss}
        tensors |= {f"parameter.{number}": tensor for number, tensor in enumerate(self.state)}
        tensors |= {f"best.{number}": tensor for number, tensor in enumerate(self.best_state)}
        return tensors

    def save(self) -> None:
        arrays = to_arrays(self._saved_tensors()) | optimiser_arrays(self.optimiser)
        about: Json = {"progress": asdict(self.progress)}
        if self.loss_scaler:
            about["loss_scaler"] = self.loss_scaler.state_dict()
        if self.whole_encoder and self.whole_encoder.batch_norms:
            about["max_tiles"] = self.backoff.max_tiles  # their statistics are of so many tiles at a time
        write_arrays(self.checkpointing.path, arrays, about, "checkpoint")
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        """Takes up the checkpoint, if there is one."""
        if not is_whole(self.checkpointing.path, "checkpoint"):
            return
        arrays, about = read_arrays(self.checkpointing.path, kind="checkpoint")
        shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in self.groups]
        arrays = upgrade_head_checkpoint(arrays, about["version"], shapes)
        tensors = self._saved_tensors()
        _copy([torch.from_numpy(arrays[name]) for name in tensors], into=list(tensors.values()))
        restore_optimiser(self.optimiser, arrays)
        if self.loss_scaler and "loss_scaler" in about:
            self.loss_scaler.load_state_dict(about["loss_scaler"])
        self.backoff.max_tiles = about.get("max_tiles", self.backoff.max_tiles)
        self.progress = FitProgress(**about["progress"])
        say(f"Resuming in epoch {self.progress.epoch + 1}.")


@torch.no_grad()
def _copy(tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
    for source, destination in zip(tensors, into, strict=True):
        destination.copy_(source)


def _as_tensor(values: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device, non_blocking=True)


def _accelerator_for(model: MilModel) -> "Accelerator":
    """One for this process alone. Runs are spread over GPUs by being separate tasks, and never share a model."""
    from accelerate import Accelerator  # slow to import, and the fast head has no use for it
    from accelerate.state import AcceleratorState
    from accelerate.utils import patch_environment

    # The tuned part casts for itself, as it must to predict, and the head is always in fp32. So accelerate's share of
    # mixed precision is to scale the loss, which only fp16 needs.
    is_fp16 = isinstance(model.tail, WholeNetwork) and model.tail.dtype == torch.float16
    precision = "fp16" if is_fp16 else "no"
    AcceleratorState._reset_state(reset_partial_state=True)  # it outlives the last task that this worker ran
    # A launcher's variables would make it wait for other ranks, or scale the loss.
    alone = {"world_size": 1, "pmi_size": 1, "ompi_comm_world_size": 1, "mv2_comm_world_size": 1, "local_rank": -1}
    with patch_environment(**alone, accelerate_gradient_accumulation_steps=1):
        return Accelerator(cpu=model.device.type == "cpu", mixed_precision=precision, device_placement=False)
