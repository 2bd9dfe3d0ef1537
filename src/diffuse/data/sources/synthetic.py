"""Noise of any shape, for checking a config without its data."""

import re

import numpy as np

from diffuse.data import splits
from diffuse.data.dataset import Captions, Column, Dataset, Reader, Texts, column, digest
from diffuse.data.query import Query
from diffuse.errors import UserError

_COUNT = 1024


def open_synthetic(query: Query) -> Dataset:
    """Each example is noise around a level that depends on its class.

    It has each standard field that is requested, made from the example or the index.
    """
    match = re.fullmatch(r"synthetic:([1-9]\d*(?:x[1-9]\d*)*)(?::(\d+))?", query.name)
    if not match or match[1].count("x") != len(query.kind.axes) - 1:
        example = "32x" * (len(query.kind.axes) - 1)
        raise UserError(f"Cannot read {query.name!r}. Write it as in synthetic:{example}3:10.")
    splits.require_train(query)
    shape, class_count = query.shape(tuple(map(int, match[1].split("x")))), int(match[2] or 0)
    labels = np.arange(max(_COUNT, class_count), dtype=np.int32) % max(class_count, 1)

    def example_at(index: int) -> np.ndarray:
        noise = np.random.default_rng(index).integers(64, size=shape, dtype=np.uint8)
        return noise + 192 * int(labels[index]) // max(class_count - 1, 1)

    def read_captions(rows: np.ndarray) -> list[Texts]:
        return [(f"noise of shade {label}",) for label in labels[rows].tolist()]

    images = column(example_at, shape, np.uint8)
    extra: dict[str, Column] = {
        "mask": lambda rows: (images(rows)[..., 0] % 4).astype(np.uint16),
        "source": lambda rows: 255 - images(rows),
        "vector": np.linspace(0, 1, len(labels), dtype=np.float32)[:, None].__getitem__,
    }
    columns = {"image": images, "label": labels.__getitem__}
    fingerprint = digest("synthetic", shape, class_count)
    for field in sorted(extra.keys() & query.extra_fields):
        columns[field], fingerprint = extra[field], digest(fingerprint, field, "synthetic")
    reader = Reader.of(len(labels), columns)
    info = query.info(reader, fingerprint, list(map(str, range(class_count))))
    captions = Captions(read_captions, np.ones_like(labels), "synthetic")
    return Dataset(reader, info, captions if "text" in query.extra_fields else None)
