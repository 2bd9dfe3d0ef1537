"""Evaluators that read labels from a backbone's frozen features, beside its untrained self."""

from typing import ClassVar, Self

import jax
import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.models.weights import NETWORK
from diffuse.projects.detcon import probes
from diffuse.projects.detcon.backbone import STATISTICS, BackboneDescription
from diffuse.training import hosts
from diffuse.training.evaluators.base import Evaluator, Result, check_finite
from diffuse.utils.progress import say
from diffuse.utils.trees import Json, Params

_BATCH_SIZE, _SHOWN = 128, 8
_features = jax.jit(BackboneDescription.features, static_argnums=0)
_calibrated = jax.jit(BackboneDescription.calibrated, static_argnums=0)


class _Probe(Evaluator):
    """Fits on `num_train` training examples, and scores on `num_test` held-out ones."""

    num_train: int = 4096
    num_test: int = 2048
    score_name: ClassVar[str]

    def accuracy(self, train: probes.Labelled, test: probes.Labelled) -> float:
        raise NotImplementedError

    def draw(self, train: Dataset, test: Dataset, features: list[np.ndarray]) -> np.ndarray | None:
        return None

    def settings(self) -> Json:
        return super().settings() | {"data": self.base_cfg.train_ds.held_out.info.fingerprint}

    def fingerprints(self, step: int) -> dict[str, str]:
        return super().fingerprints(step) | {"train": self.base_cfg.train_ds.info.fingerprint}

    def check(self) -> None:
        super().check()
        if self.num_train < 2 or self.num_test < 1:
            raise UserError(f"{self.name} needs num_train of 2 or more, and num_test of 1 or more.")
        data = self.base_cfg.train_ds
        if not data.held_out.info.class_names and data.info.class_names:
            raise UserError(
                f"The held-out split of {data.source} has no labels for {self.name} to score. Set "
                "train_ds.hold_out to keep some labelled examples out."
            )

    def smoke_test(self) -> Self:
        return self.replace(num_train=8, num_test=8, ema=None)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        data, model = self.base_cfg.train_ds, self.base_cfg.model.description
        train, test = _some(data.dataset, self.num_train), _some(data.held_out, self.num_test)
        labels = [part.read(range(len(part)), fields=["label"])["label"] for part in (train, test)]
        if len(np.unique(labels[0])) < 2:
            say(f"note: {self.name} needs examples of two classes, so it skips {train.info.name}.")
            return Result({})

        start = self.base_cfg.trainstep.init(
            data.element_spec, skip_transforms=True, skip_optimizer=True
        )
        # BatchNorm's first statistics fit no data, and would make the baseline too easy to beat.
        images = train.read(range(min(len(train), _BATCH_SIZE)), fields=["image"])["image"]
        first = _backbone(hosts.whole(start.params), start.collections)
        untrained = _calibrated(model, first, images)
        trained = _backbone(self.params(state, step), state.collections)
        after, before = (
            [_extract(model, variables, part) for part in (train, test)]
            for variables in (trained, untrained)
        )
        scalars = {
            prefix + self.score_name: self.accuracy(*map(probes.Labelled, features, labels))
            for prefix, features in {"": after, "untrained_": before}.items()
        }
        return Result(scalars, self.draw(train, test, after))


class LinearProbe(_Probe):
    """`probe_accuracy` and `untrained_probe_accuracy`, of logistic regression on held-out data."""

    score_name = "probe_accuracy"

    def accuracy(self, train: probes.Labelled, test: probes.Labelled) -> float:
        return probes.linear_accuracy(train, test)


class NearestNeighbours(_Probe):
    """`knn_accuracy` and `untrained_knn_accuracy`, of a vote among `k` on held-out data.

    It also draws some held-out images, each before its nearest training images.
    """

    k: int = 20
    score_name = "knn_accuracy"

    def check(self) -> None:
        super().check()
        if self.k < 1:
            raise UserError(f"{self.name} needs at least one neighbour, not {self.k}.")

    def accuracy(self, train: probes.Labelled, test: probes.Labelled) -> float:
        return probes.neighbour_accuracy(train, test, self.k)

    def draw(self, train: Dataset, test: Dataset, features: list[np.ndarray]) -> np.ndarray:
        found = probes.nearest(features[0], features[1][:_SHOWN], _SHOWN)
        queries = test.read(range(len(found)), fields=["image"])["image"]
        others = train.read(found.ravel(), fields=["image"])["image"]
        rows = np.concatenate([queries[:, None], np.split(others, len(found))], axis=1)
        return pixels.grid(np.concatenate(rows), columns=rows.shape[1])


def _some(dataset: Dataset, count: int) -> Dataset:
    """Chooses at random, since even spacing can fall in step with classes that take turns."""
    return dataset.subset(np.argsort(np.random.PCG64(0).random_raw(len(dataset)))[:count])


def _backbone(params: Params, collections: Params) -> Params:
    statistics = hosts.whole(collections[STATISTICS][NETWORK])
    return {"params": params[NETWORK], STATISTICS: statistics}


def _extract(model: BackboneDescription, variables: Params, dataset: Dataset) -> np.ndarray:
    size, found = min(len(dataset), _BATCH_SIZE), []
    for start in range(0, len(dataset), size):
        # Filling up the last batch spares a second compilation.
        images = dataset.read((start + np.arange(size)) % len(dataset), fields=["image"])["image"]
        found.append(np.asarray(_features(model, variables, images)))
        check_finite(found[-1], "features")
    return np.concatenate(found)[: len(dataset)]
