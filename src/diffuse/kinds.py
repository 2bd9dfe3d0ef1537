"""What an example is: an image, or any other array. A kind draws examples and writes them."""

import dataclasses
import io
from typing import Protocol

import numpy as np

from diffuse import pixels
from diffuse.errors import UserError, suggest

__all__ = ["Array", "Image", "Kind"]


class Kind(Protocol):
    """A frozen dataclass of JSON-friendly fields. Subclass it to inherit the defaults."""

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of one example's axes. Channels come last."""

    @property
    def features(self) -> str | None:
        """What scores compare examples by, whatever `aux.features` says. `pixels` is the values."""
        return "pixels"

    def picture(self, examples: np.ndarray) -> np.ndarray:
        """Returns a uint8 NHWC tile for each example, which is in the data's own units."""
        raise NotImplementedError

    def file(self, example: np.ndarray) -> tuple[str, bytes]:
        """Returns the ending and the content of the file that holds one example."""
        content = io.BytesIO()
        np.save(content, example)
        return ".npy", content.getvalue()


@dataclasses.dataclass(frozen=True)
class Image(Kind):
    """A picture, or a field of floats on a grid. Only these are decoded, cropped and flipped."""

    axes = ("height", "width", "channels")
    features = None

    def picture(self, examples: np.ndarray) -> np.ndarray:
        return pixels.displayable(examples)


@dataclasses.dataclass(frozen=True)
class Array(Kind):
    """Floats with these axes, which are read as they are stored."""

    axes: tuple[str, ...] = ("channels",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", tuple(self.axes))


_BY_NAME: dict[str, Kind] = {"images": Image()}


def named(kind: Kind | str) -> Kind:
    if not isinstance(kind, str):
        return kind
    if kind not in _BY_NAME:
        raise UserError(f"There is no kind of example {kind!r}. {suggest(kind, _BY_NAME)}")
    return _BY_NAME[kind]
