"""Splits a data set in three, and scores samples against its held-out parts in two feature spaces.

Settings are chosen on the part `choose`, and figures are taken on `report`. Generators and the
classifier train on the rest.
"""

import functools
import pathlib

import classifier
import numpy as np
from points import SPACES, Scores

from diffuse.data import open_dataset
from diffuse.pretrained.extractors import open_extractor
from diffuse.scores.frechet import Frechet
from diffuse.scores.moments import Moments

HELD_OUT = "choose", "report"
_MOST_HELD_OUT, _MOST_SAMPLES, _BATCH = 2000, 1000, 50


class Judge:
    """What it prepares stays in `folder`, and `overrides` give a config the part to train on."""

    def __init__(self, source: str, image_size: int, folder: pathlib.Path) -> None:
        self.folder = folder
        self.overrides = {"aux.data": str(folder / "train.npz"), "aux.image_size": image_size}
        if not (folder / "train.npz").exists():
            _split(source, image_size, folder)
        self.parts = {name: dict(np.load(folder / f"{name}.npz")) for name in (*HELD_OUT, "train")}
        train = self.parts["train"]
        self._classifier = classifier.trained(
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
        own, labels = self._classifier.judge(images)
        padded = np.resize(images, (-(-len(images) // _BATCH), _BATCH, *images.shape[1:]))
        tokens = np.concatenate([self._dinov2(batch)["pooled"] for batch in padded])
        return {"classifier": own, "dinov2": tokens[: len(images)]}, labels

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
            own = view.reshape(len(view), -1) / np.float32(255)
            squares = lengths - 2 * own @ rows.T + np.square(own).sum(1, keepdims=True)
            nearest, second = np.partition(squares, 1, axis=1)[:, :2].T
            is_copy |= 9 * nearest < second
        return float(is_copy.mean())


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
