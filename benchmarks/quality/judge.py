"""Splits a data set in three, and scores samples against its held-out parts in two feature spaces.

Settings are chosen on the part `choose`, and figures are taken on `report`. Generators and the
classifier train on the rest.
"""

import functools
import itertools
import pathlib

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.quality.results import SPACES, Scores
from diffuse.data import open_dataset
from diffuse.pretrained.features.extractors import open_extractor
from diffuse.scores.frechet import Frechet, Moments

HELD_OUT = "choose", "report"
_MOST_HELD_OUT, _MOST_SAMPLES, _DINOV2_BATCH = 2000, 1000, 50
# The classifier
_WIDTHS = 32, 64, 128, 128
_BATCH, _SHIFT = 128, 2
_EPOCHS, _FEWEST_SEEN, _MOST_SEEN = 10, 60_000, 300_000


class Judge:
    """What it prepares stays in `folder`, and `overrides` give a config the part to train on."""

    def __init__(self, source: str, image_size: int, folder: pathlib.Path) -> None:
        self.folder = folder
        self.overrides = {"aux.data": str(folder / "train.npz"), "aux.image_size": image_size}
        if not (folder / "train.npz").exists():
            _split(source, image_size, folder)
        self.parts = {name: dict(np.load(folder / f"{name}.npz")) for name in (*HELD_OUT, "train")}
        train = self.parts["train"]
        self._classifier = _trained_classifier(
            train["images"], train["labels"], folder / "classifier.pt"
        )
        self._dinov2 = open_extractor("dinov2-small@56")

    @classmethod
    def within(cls, parent: pathlib.Path, source: str, image_size: int) -> "Judge":
        name = f"{pathlib.Path(source).stem}-{image_size}"
        return cls(source, image_size, parent.absolute() / name)

    def stand_ins(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        """Real images of the other part. They are the floor, and samples take their labels."""
        (other,) = (self.parts[name] for name in HELD_OUT if name != part)
        return other["images"][:_MOST_SAMPLES], other["labels"][:_MOST_SAMPLES]

    def floor(self, part: str) -> Scores:
        return self.score(*self.stand_ins(part), part)

    def score(self, images: np.ndarray, labels: np.ndarray, part: str) -> Scores:
        """Returns each space's Fréchet distance, and the fractions of right labels and copies."""
        features, found = self._features(images)
        scores = {s: self._references[part, s].distance(Moments.of(features[s])) for s in SPACES}
        return scores | {"right": float(np.mean(found == labels)), "copies": self._copies(images)}

    def _features(self, images: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        features, labels = self._classifier.judge(images)
        padded = np.resize(
            images, (-(-len(images) // _DINOV2_BATCH), _DINOV2_BATCH, *images.shape[1:])
        )
        tokens = np.concatenate([self._dinov2(batch)["pooled"] for batch in padded])
        return {"classifier": features, "dinov2": tokens[: len(images)]}, labels

    @functools.cached_property
    def _references(self) -> dict[tuple[str, str], Frechet]:
        references = {}
        for part in HELD_OUT:
            if not (path := self.folder / f"{part}_features.npz").exists():
                _save(path, self._features(self.parts[part]["images"])[0])
            references |= {
                (part, s): Frechet(Moments.of(rows)) for s, rows in np.load(path).items()
            }
        return references

    def _copies(self, images: np.ndarray) -> float:
        """A copy is a third as far from its nearest training image as from the next one.

        That is the criterion of Yoon et al. (2023), and mirror images count too.
        """
        train = self.parts["train"]["images"]
        rows = train.reshape(len(train), -1) / np.float32(255)
        lengths, is_copy = np.square(rows).sum(1), np.zeros(len(images), bool)
        for view in (images, images[:, :, ::-1]):
            flat = view.reshape(len(view), -1) / np.float32(255)
            squares = lengths - 2 * flat @ rows.T + np.square(flat).sum(1, keepdims=True)
            nearest, second = np.partition(squares, 1, axis=1)[:, :2].T
            is_copy |= 9 * nearest < second
        return float(is_copy.mean())


class Classifier(nn.Module):
    """A small convolutional network, whose features and labels judge samples."""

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


def _trained_classifier(images: np.ndarray, labels: np.ndarray, path: pathlib.Path) -> Classifier:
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


def _split(source: str, image_size: int, folder: pathlib.Path) -> None:
    dataset = open_dataset(source, image_size=image_size)
    examples, order = dataset.read(np.arange(len(dataset))), np.random.default_rng(0)
    count = min(_MOST_HELD_OUT, len(dataset) // 6)
    parts = np.split(order.permutation(len(dataset)), [count, 2 * count])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in zip((*HELD_OUT, "train"), parts, strict=True):
        arrays = {"images": examples["image"][rows], "labels": examples["label"][rows]}
        _save(folder / f"{name}.npz", arrays | {"class_names": np.array(dataset.info.class_names)})


def _save(path: pathlib.Path, arrays: dict[str, np.ndarray]) -> None:
    np.savez(partial := path.with_suffix(".partial.npz"), **arrays)
    partial.rename(path)
