"""Data sets in any of the usual layouts, their batches, and prepared shards."""

from diffuse.data.batching import batches
from diffuse.data.dataset import ArraySpec, Dataset, DatasetInfo
from diffuse.data.opening import open_dataset
from diffuse.data.preparing import prepare
from diffuse.data.recordings import Recording
from diffuse.data.splits import MissingSplitError

__all__ = [
    "ArraySpec",
    "Dataset",
    "DatasetInfo",
    "MissingSplitError",
    "Recording",
    "batches",
    "open_dataset",
    "prepare",
]
