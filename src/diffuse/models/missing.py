"""What a model keeps of the gaps in its training data."""

import base64
import dataclasses
import math
import zlib
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class MissingValues:
    """The data had NaN. A network is given 0 there, is told where that is, and has no loss there.

    Attributes:
        packed: The places at which no example had a value, as compressed bits. Samples are NaN
            there, and whole elsewhere.
    """

    packed: str = dataclasses.field(default="", repr=False)

    @classmethod
    def of(cls, never_observed: np.ndarray) -> Self:
        bits = zlib.compress(np.packbits(never_observed).tobytes())
        return cls(base64.b64encode(bits).decode() if never_observed.any() else "")

    def never_observed(self, shape: tuple[int, ...]) -> np.ndarray:
        if not self.packed:
            return np.zeros(shape, bool)
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.packed)), np.uint8)
        return np.unpackbits(bits, count=math.prod(shape)).reshape(shape).astype(bool)
