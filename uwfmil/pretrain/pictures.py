"""Loss curves, and crops as they were masked and reconstructed."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uwfmil.core.files import Json, publishing
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.crops import Crops
from uwfmil.pretrain.mae import MaskedAutoencoder

EXAMPLES = 8


def _save(figure: Figure, path: Path) -> None:
    with publishing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


def draw_losses(history: list[Json], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, epochs = figure.subplots(), [line["epoch"] for line in history]
    for name, label in (("train_loss", "training"), ("val_loss", "validation")):
        axes.plot(epochs, [line[name] for line in history], marker=".", label=label)
    axes.axhline(history[-1]["val_loss_of_mean"], color="grey", linestyle=":", label="predicting the mean")
    axes.set(xlabel="epoch", ylabel="mean squared error on masked patches", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    _save(figure, path)


@torch.no_grad()
def draw_reconstructions(mae: MaskedAutoencoder, data: Crops, shown: int, path: Path) -> None:
    crops, order, weight = data.batch(0, 0, min(data.total, EXAMPLES * data.how.crops))
    usable = weight.nonzero()[:, 0]
    if not len(usable):
        return
    picks = usable[:: max(1, len(usable) // EXAMPLES)][:EXAMPLES]
    crops, order, device = crops[picks], order[picks], mae.mask_token.device
    predicted = mae.predict(crops.to(device), order.to(device), shown)[0].cpu()
    original = mae.patchify(crops).float() / 127.5 - 1
    hidden = torch.arange(len(crops))[:, None], order[:, shown:]
    if mae.normalise_targets:  # the model predicts each patch's pattern; its level and contrast are borrowed
        predicted = predicted * original[hidden].std(dim=-1, keepdim=True) + original[hidden].mean(dim=-1, keepdim=True)
    rows = {"original": original, "masked": original.clone(), "reconstructed": original.clone()}
    rows["masked"][hidden], rows["reconstructed"][hidden] = torch.nan, predicted
    figure = Figure(figsize=(1.6 * len(crops) + 0.3, 4.9), layout="constrained")
    side = TILE // mae.patch
    for axes_row, (title, patches) in zip(figure.subplots(3, len(crops), squeeze=False), rows.items(), strict=True):
        images = patches.reshape(-1, side, side, mae.patch, mae.patch).transpose(2, 3).reshape(-1, TILE, TILE).numpy()
        for axes, image, truth in zip(axes_row, images, original.numpy(), strict=True):
            axes.imshow(image, cmap="grey", vmin=truth.min() - 0.05, vmax=np.quantile(truth, 0.999) + 0.05)
            axes.set(xticks=[], yticks=[], facecolor="#30475e")
        axes_row[0].set_ylabel(title)
    _save(figure, path)
