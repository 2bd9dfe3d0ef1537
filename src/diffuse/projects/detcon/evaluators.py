"""Probes: classifiers on a backbone's frozen features, with the untrained one as a baseline."""

import warnings
from typing import Any, ClassVar

import jax
import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.models.weights import NETWORK
from diffuse.projects.detcon.resnet import STATISTICS, BackboneDescription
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

    def classifier(self, num_train: int) -> Any:
        """Returns one of scikit-learn's. That is slow to import, so only methods import it."""
        raise NotImplementedError

    def picture(
        self, probe: Any, test_features: np.ndarray, train: Dataset, test: Dataset
    ) -> np.ndarray | None:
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

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        data, model = self.base_cfg.train_ds, self.base_cfg.model.description
        train, test = _subset(data.dataset, self.num_train), _subset(data.held_out, self.num_test)
        train_labels, test_labels = (
            part.read(range(len(part)), fields=["label"])["label"] for part in (train, test)
        )
        if len(np.unique(train_labels)) < 2:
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

        def fit(variables: Params) -> tuple[Any, np.ndarray]:
            features = _extract(model, variables, train)
            probe = _fitted(self.classifier(len(train)), features, train_labels)
            return probe, _extract(model, variables, test)

        (probe, features), (baseline, baseline_features) = fit(trained), fit(untrained)
        scalars = {
            self.score_name: float(probe.score(features, test_labels)),
            f"untrained_{self.score_name}": float(baseline.score(baseline_features, test_labels)),
        }
        return Result(scalars, self.picture(probe, features, train, test))


class LinearProbe(_Probe):
    """`probe_accuracy` and `untrained_probe_accuracy`, of logistic regression on held-out data."""

    score_name = "probe_accuracy"

    def classifier(self, num_train: int) -> Any:
        from sklearn import linear_model

        return linear_model.LogisticRegression(max_iter=500)


class NearestNeighbours(_Probe):
    """`knn_accuracy` and `untrained_knn_accuracy`, of a vote among `k` on held-out data.

    Its picture shows some held-out images, each before its nearest training images.
    """

    k: int = 20
    score_name = "knn_accuracy"

    def check(self) -> None:
        super().check()
        if self.k < 1:
            raise UserError(f"{self.name} needs at least one neighbour, not {self.k}.")

    def classifier(self, num_train: int) -> Any:
        from sklearn import neighbors

        return neighbors.KNeighborsClassifier(min(self.k, num_train), metric="cosine")

    def picture(
        self, probe: Any, test_features: np.ndarray, train: Dataset, test: Dataset
    ) -> np.ndarray:
        standardised = probe[0].transform(test_features[:_SHOWN])
        _, nearest = probe[-1].kneighbors(standardised, min(_SHOWN, len(train)))
        queries = test.read(range(len(nearest)), fields=["image"])["image"]
        neighbours = train.read(nearest.ravel(), fields=["image"])["image"]
        rows = np.concatenate([queries[:, None], np.split(neighbours, len(nearest))], axis=1)
        return pixels.grid(np.concatenate(rows), columns=rows.shape[1])


def _fitted(classifier: Any, features: np.ndarray, labels: np.ndarray) -> Any:
    """Returns a pipeline that standardises features, and then classifies them."""
    from sklearn import exceptions, pipeline, preprocessing

    probe = pipeline.make_pipeline(preprocessing.StandardScaler(), classifier)
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        return probe.fit(features, labels)


def _subset(dataset: Dataset, count: int) -> Dataset:
    """Chooses at random, since even spacing can alias with labels that repeat in a cycle."""
    return dataset.subset(np.argsort(np.random.PCG64(0).random_raw(len(dataset)))[:count])


def _backbone(params: Params, collections: Params) -> Params:
    statistics = hosts.whole(collections[STATISTICS][NETWORK])
    return {"params": params[NETWORK], STATISTICS: statistics}


def _extract(model: BackboneDescription, variables: Params, dataset: Dataset) -> np.ndarray:
    size, features = min(len(dataset), _BATCH_SIZE), []
    for start in range(0, len(dataset), size):
        # Filling up the last batch spares a second compilation.
        images = dataset.read((start + np.arange(size)) % len(dataset), fields=["image"])["image"]
        features.append(np.asarray(_features(model, variables, images)))
        check_finite(features[-1], "features")
    return np.concatenate(features)[: len(dataset)]
