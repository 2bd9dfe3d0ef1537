"""The `.npy` files of `diffuse sample`, which hold the solver's output and say how to decode it.

The format has no place for notes, so a record follows the array, where NumPy does not look.
"""

import json
from typing import IO

import numpy as np
from etils import epath

from diffuse import pixels
from diffuse.data import storage
from diffuse.data.sources.array_files import StoredArray
from diffuse.pictures import Scale
from diffuse.utils.trees import Json

_MARK = b"diffuse solver output, NHWC"
_LENGTH_BYTES = 4


def write_record(stream: IO[bytes], scale: Scale | None, is_latent: bool) -> None:
    record = json.dumps({"scale": scale, "is_latent": is_latent}).encode()
    stream.write(record + len(record).to_bytes(_LENGTH_BYTES) + _MARK)


class SolverOutput:
    """Reads as a `StoredArray` of bytes or of the data's own units. Latents stay as they are."""

    def __init__(self, stored: StoredArray, record: Json) -> None:
        self._stored, self._scale = stored, record["scale"]
        self.shape, self.blocks = stored.shape, stored.blocks
        self.dtype = stored.dtype if self._scale or record["is_latent"] else np.dtype(np.uint8)

    def take(self, indices: np.ndarray) -> np.ndarray:
        x = self._stored.take(indices)
        if self._scale:
            mean, std = np.array(self._scale, np.float32)
            return x * std + mean
        return pixels.to_bytes(x) if self.dtype == np.uint8 else x


def open_solver_output(path: epath.Path) -> SolverOutput | None:
    """Returns None for any other file."""
    tail = _LENGTH_BYTES + len(_MARK)
    end = storage.size_and_time(path)[0] - tail
    if end < 0 or not (last := storage.read_range(path, end, tail)).endswith(_MARK):
        return None
    length = int.from_bytes(last[:_LENGTH_BYTES])
    record = json.loads(storage.read_range(path, end - length, length))
    return SolverOutput(StoredArray(path), record)
