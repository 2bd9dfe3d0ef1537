"""What a condition is. Its methods run on the host, outside the training step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from diffuse.diffusion.network import Role, check_role, usual_role

if TYPE_CHECKING:
    from diffuse.pretrained.text.text_cache import Store

Arrays = Mapping[str, np.ndarray]
"""By name, arrays with a row for each example."""
Randoms = Sequence[np.random.Generator]
"""A generator for each example."""


class Survey(Protocol):
    """The training data, as a condition sees it when it is fitted."""

    @property
    def name(self) -> str: ...

    @property
    def mask_ids_vary(self) -> bool:
        """Whether each mask is numbered by itself, so that its ids mean nothing in another."""

    @property
    def vector_columns(self) -> tuple[str, ...]:
        """The name of each number of its vectors, if they have names."""

    @property
    def token_stores(self) -> Sequence["Store"]:
        """What text encoders made of its captions when it was prepared."""

    def example(self, field: str) -> np.ndarray | None:
        """Returns the first example's value of a field, or None if the data has no such field."""

    def batches(self, field: str) -> Iterator[np.ndarray]:
        """Yields all the values of a field."""

    def moments(self, field: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns the mean and the std along a field's last axis."""


class Condition(Protocol):
    """A frozen dataclass of JSON-friendly fields. Subclass it to inherit the defaults.

    It turns the fields of the data into `inputs`, which are what a user gives when sampling, and
    those into one float array, which the network takes in its `role`.

    ```python
    @dataclasses.dataclass(frozen=True)
    class Brightness(Condition):
        name, fields, inputs = "brightness", ("image",), ("vectors",)
        dropout: float = 0.1

        def from_data(self, batch, randoms):
            return {"vectors": batch["image"].mean(axis=(1, 2, 3))[:, None] / 255}

        def input_shape(self, name):
            return (1,)

        def encode(self, given):
            return np.pad(given["vectors"], ((0, 0), (0, 1)), constant_values=1)
    ```
    """

    @property
    def name(self) -> str:
        """Its key among the labels, and in `--guidance_on`."""

    @property
    def fields(self) -> tuple[str, ...]:
        """What it reads of the data, such as an array or a numeric column of any name."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names under which `Model.sample` takes it. `prompt` is text, and all else numbers."""

    @property
    def dropout(self) -> float:
        """The fraction of examples that are trained without it, so that guidance can use it."""

    @property
    def role(self) -> Role | None:
        """Where a network takes it.

        `modulation` is added to the embedding of the time. `input` has the example's axes, and
        joins its channels. `context` is (tokens, size), and is attended to where its last channel
        is 1. Left out, it is the one that the shape leaves no question of.
        """
        return None

    @property
    def takes_missing(self) -> bool:
        """Whether `encode` takes NaN for a missing value, and gives none."""
        return False

    def null(self) -> np.ndarray:
        """Returns what `encode` stands for when it is left out, for one example."""
        return np.zeros(self.encoded_shape(), np.float32)

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        """Returns the inputs of these examples."""

    def input_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of one example of an input. A text or a number has the shape ()."""

    def encode(self, given: Arrays) -> np.ndarray:
        """Returns what the network is given for these inputs."""

    def for_data(self, data: Survey) -> Self | None:
        """Returns a copy that holds the data's shapes and statistics, or None to be left out."""
        return self

    def encoded_shape(self) -> tuple[int, ...]:
        """Returns the shape that `encode` gives one example."""
        blank = {name: np.zeros((1, *self.input_shape(name)), np.uint8) for name in self.inputs}
        return self.encode(blank).shape[1:]

    def pinned(self) -> Self:
        """Returns the copy for `model.json`, which records any frozen network by its hash."""
        return self

    def smoke_test(self) -> Self:
        """Returns a copy that downloads nothing."""
        return self

    def review(self, data: Survey) -> None:
        """Warns, as training starts, of whatever it will lose of the data."""
        return None

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns a user's input, which has the right shape, as `from_data` would give it."""
        return values

    def disturbed(self, encoded: np.ndarray, randoms: Randoms) -> np.ndarray:
        """Augments it, in training alone."""
        return encoded

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        """Corrects finished samples by whatever the inputs fix exactly."""
        return images

    def picture(self, given: Arrays) -> np.ndarray | None:
        """Returns the inputs as NHWC images of the samples' size, for a grid."""
        return None


def null_of(condition: Condition) -> np.ndarray:
    return np.asarray(condition.null(), np.float32)


def role_of(condition: Condition, example_rank: int) -> Role:
    """Returns the role, if it is known and fits the shape."""
    rank = len(condition.encoded_shape())
    role = condition.role or usual_role(condition.name, rank, example_rank)
    check_role(condition.name, role, rank, example_rank)
    return role
