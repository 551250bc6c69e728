"""The protocol as a competent user would write it. Run as a script, it is the whole study's baseline.

python -m benchmarks.plain FOLDER SPLITS.csv EPOCHS DEVICE
"""

import copy
import sys
from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torchvision import transforms

from uwfmil.encoders.positions import sine_cosine

PREPARE = transforms.Compose([transforms.Resize((1024, 1024)), transforms.Grayscale()])
PLACES = torch.tensor([(column, row) for row in range(5) for column in range(5)])


def prepare(path: Path) -> Image.Image:
    return PREPARE(Image.open(path).convert("RGB"))


def bag_of(image: Image.Image) -> Tensor:
    x = (transforms.functional.to_tensor(image) - 0.5) / 0.5
    return torch.stack([x[:, 196 * r : 196 * r + 224, 196 * c : 196 * c + 224] for c, r in PLACES]).repeat(1, 3, 1, 1)


class PlainHead(nn.Module):
    def __init__(self, width: int, outputs: int, dropout: float = 0.3) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.Linear(width, 128), nn.Tanh(), nn.Linear(128, 1, bias=False))
        self.classifier = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
        self.dropout = dropout

    def forward(self, h: Tensor) -> Tensor:
        if self.training:
            draws = torch.rand(len(h), device=h.device)
            h = h[draws >= draws.max().clamp(max=self.dropout)]
        return self.classifier((self.attention(h).softmax(dim=0) * h).sum(dim=0))


def train_epoch(
    head: nn.Module, optimiser: torch.optim.Optimizer, bags: Tensor, labels: Tensor, order: list[int]
) -> None:
    weights = len(labels) / (2 * labels.bincount())
    head.train()
    for row in order:
        loss = weights[labels[row]] * nn.functional.binary_cross_entropy_with_logits(
            head(bags[row])[0], labels[row].float()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


@torch.no_grad()
def auroc(head: nn.Module, bags: Tensor, labels: Tensor) -> float:
    return float(roc_auc_score(labels.cpu(), torch.cat([head.eval()(bag) for bag in bags]).cpu()))


def fit(parts: dict[str, tuple[Tensor, Tensor]], seed: int, epochs: int) -> float:
    torch.manual_seed(seed)
    head = PlainHead(512, 1).to(parts["train"][0].device)
    optimiser, best, kept = torch.optim.Adam(head.parameters(), 1e-3), -1.0, head
    for _ in range(epochs):
        train_epoch(head, optimiser, *parts["train"], torch.randperm(len(parts["train"][1])).tolist())
        if (score := auroc(head, *parts["val"])) > best:
            best, kept = score, copy.deepcopy(head)
    return auroc(kept, *parts["test"])


def main(folder: Path, splits: pd.DataFrame, epochs: int, device: str) -> None:
    encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().to(device)
    with torch.no_grad():
        cache = {name: encoder(bag_of(prepare(folder / name)).to(device)) for name in splits.image.unique()}
    torch.save(cache, folder.parent / "features.pt")
    positions, rows = sine_cosine(PLACES, 512).to(device), []
    for fold, images in splits.groupby("fold"):
        parts = {
            str(part): (
                torch.stack([cache[name] for name in chosen.image]) + positions,
                torch.tensor(chosen.image.str.startswith("1/").tolist(), device=device).long(),
            )
            for part, chosen in images.groupby("split")
        }
        rows += [{"seed": seed, "fold": fold, "auroc": fit(parts, seed, epochs)} for seed in range(3)]
    pd.DataFrame(rows).to_csv(folder.parent / "plain.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]), pd.read_csv(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
