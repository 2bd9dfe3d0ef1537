"""A small convolutional classifier in PyTorch, whose features and labels judge samples."""

import itertools
import pathlib

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_WIDTHS = 32, 64, 128, 128
_BATCH, _SHIFT = 128, 2
_EPOCHS, _FEWEST_SEEN, _MOST_SEEN = 10, 60_000, 300_000


class Classifier(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise((channels, *_WIDTHS)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2)]
            layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
        del layers[-3]  # The last map is averaged instead.
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(_WIDTHS[-1], classes)

    @torch.inference_mode()
    def judge(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features and the label of each uint8 image."""
        features = torch.cat([self.features(part) for part in _tensor(images).split(_BATCH)])
        return features.numpy(), self.head(features).argmax(1).numpy()


def trained(images: np.ndarray, labels: np.ndarray, path: pathlib.Path) -> Classifier:
    """Trains one, unless `path` holds its weights already."""
    torch.manual_seed(0)
    model = Classifier(images.shape[-1], int(labels.max()) + 1)
    model = model.to(memory_format=torch.channels_last)
    if not path.exists():
        _fit(model, images, torch.from_numpy(labels).long())
        torch.save(model.state_dict(), partial := path.with_suffix(".partial"))
        partial.rename(path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def _fit(model: Classifier, images: np.ndarray, labels: torch.Tensor) -> None:
    steps = int(np.clip(_EPOCHS * len(images), _FEWEST_SEEN, _MOST_SEEN)) // _BATCH
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.2)
    random, (height, width) = np.random.default_rng(0), images.shape[1:3]
    padded = np.pad(images, [(0, 0), (_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)], "edge")
    for step in range(steps):
        rows, (top, left) = (
            random.integers(len(images), size=_BATCH),
            random.integers(2 * _SHIFT + 1, size=2),
        )
        batch = padded[rows, top : top + height, left : left + width][:, :, :: (-1) ** step]
        logits = model.head(model.features(_tensor(batch)))
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()


def _tensor(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images / np.float32(127.5) - 1).movedim(-1, 1)
