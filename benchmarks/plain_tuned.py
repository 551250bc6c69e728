"""Tunes a timm network to grade images, as a careful user would by hand. It is the baseline of `--recipe tuned`.

python -m benchmarks.plain_tuned TABLE.csv PREDICTIONS.csv [--network NAME] [--size PX] [--epochs N]

TABLE has `image`, a whole-number `label`, and a `split` of train, val or test. It uses nothing of uwfmil.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

BATCH = 16
WEIGHT_DECAY = 0.05
FLIPS = ((), (3,), (2,), (2, 3))
AUGMENT = transforms.Compose(
    [
        transforms.RandomHorizontalFlip(),
        transforms.RandomAffine(180, (0.05, 0.05), (0.9, 1.1), interpolation=transforms.InterpolationMode.BILINEAR),
        transforms.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2),
    ]
)


class Photographs(Dataset[tuple[Tensor, float]]):
    """Decoded and resized once, and then held in memory."""

    def __init__(self, table: pd.DataFrame, size: int, model: nn.Module, augment: bool) -> None:
        resize = transforms.Resize((size, size))
        self.images = [resize(Image.open(path).convert("RGB")) for path in table.image]
        self.grades = table.label.to_numpy(np.float32)
        config = timm.data.resolve_model_data_config(model)
        steps = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
        self.transform = transforms.Compose([AUGMENT, *steps] if augment else steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, float]:
        return self.transform(self.images[index]), self.grades[index]


class Script:
    """The network, its data and its optimiser."""

    def __init__(self, train: pd.DataFrame, options: argparse.Namespace) -> None:
        torch.manual_seed(options.seed)
        self.options = options
        self.device = torch.device(options.device)
        torch.backends.cudnn.benchmark = True
        self.model = timm.create_model(options.network, pretrained=True, num_classes=1)
        self.model.get_classifier().bias.data.fill_(train.label.mean())
        self.model.to(self.device, memory_format=torch.channels_last)
        self.batches = self.loader(train, training=True)
        self.optimiser = create_optimizer_v2(self.model, "adamw", options.learning_rate, WEIGHT_DECAY)
        steps = options.epochs * len(self.batches)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimiser, options.learning_rate, steps, pct_start=0.1, cycle_momentum=False
        )

    def loader(self, table: pd.DataFrame, training: bool) -> DataLoader[tuple[Tensor, float]]:
        return DataLoader(
            Photographs(table, self.options.size, self.model, augment=training),
            BATCH,
            shuffle=training,
            drop_last=training,
            num_workers=self.options.workers,
            persistent_workers=self.options.workers > 0,
            pin_memory=self.device.type == "cuda",
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.device, memory_format=torch.channels_last, non_blocking=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.options.precision == "bf16"):
            return self.model(images)[:, 0].float()

    def train_epoch(self) -> float:
        self.model.train()
        total = torch.zeros((), device=self.device)
        for images, grades in self.batches:
            loss = nn.functional.mse_loss(self.forward(images), grades.to(self.device))
            self.optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimiser.step()
            self.schedule.step()
            total += loss.detach()
        return total.item() / len(self.batches)

    @torch.no_grad()
    def scores(self, batches: DataLoader[tuple[Tensor, float]], flips: tuple[tuple[int, ...], ...]) -> np.ndarray:
        self.model.eval()
        means = [torch.stack([self.forward(images.flip(axes)) for axes in flips]).mean(dim=0) for images, _ in batches]
        return torch.cat(means).cpu().numpy()


def qwk(grades: np.ndarray, scores: np.ndarray, cuts: np.ndarray) -> float:
    predicted = np.searchsorted(np.sort(cuts), scores)
    return float(cohen_kappa_score(grades, predicted, labels=range(len(cuts) + 1), weights="quadratic"))


def fitted_cuts(grades: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Starts from rounding, and moves one cut point at a time to where the QWK is best."""
    cuts = np.arange(grades.max()) + 0.5
    for _ in range(2):
        for index in range(len(cuts)):
            is_moved = np.arange(len(cuts)) == index
            trials = [cuts + shift * is_moved for shift in sorted(np.linspace(-0.5, 0.5, 21), key=abs)]
            cuts = max(trials, key=lambda trial: qwk(grades, scores, trial))
    return np.sort(cuts)


def main(options: argparse.Namespace) -> None:
    table = pd.read_csv(options.table)
    train, val, test = (table[table.split == part] for part in ("train", "val", "test"))
    script = Script(train, options)
    val_batches = script.loader(val, training=False)
    grades = val.label.to_numpy()

    best_score = -1.0
    for epoch in range(options.epochs):
        loss = script.train_epoch()
        scores = script.scores(val_batches, FLIPS[:1])
        score = qwk(grades, scores, fitted_cuts(grades, scores))
        print(f"epoch {epoch + 1}: loss {loss:.3f}, validation QWK {score:.3f}", flush=True)
        if score > best_score:
            best_score = score
            best_weights = copy.deepcopy(script.model.state_dict())
    script.model.load_state_dict(best_weights)

    val_scores = script.scores(val_batches, FLIPS)
    cuts = fitted_cuts(grades, val_scores)
    scores = np.concatenate([val_scores, script.scores(script.loader(test, training=False), FLIPS)])
    held_out = pd.concat([val, test]).assign(score=scores, predicted=np.searchsorted(cuts, scores))
    held_out.to_csv(options.predictions, index=False)


def parser() -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("table", type=Path)
    arguments.add_argument("predictions", type=Path)
    arguments.add_argument("--network", default="resnet18.a1_in1k")
    arguments.add_argument("--size", type=int, default=256)
    arguments.add_argument("--epochs", type=int, default=8)
    arguments.add_argument("--learning-rate", type=float, default=1e-3)
    arguments.add_argument("--precision", default="bf16", choices=("bf16", "fp32"))
    arguments.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments.add_argument("--workers", type=int, default=0, help="loader processes; a GPU needs about 8")
    arguments.add_argument("--seed", type=int, default=0)
    return arguments


if __name__ == "__main__":
    main(parser().parse_args())
