"""Made-up images of any shape, for checking a config without its data."""

import dataclasses
import re

import numpy as np

from diffuse.data import splits
from diffuse.data.dataset import (
    OWN_MASKS,
    Captions,
    Dataset,
    DatasetInfo,
    PixelSource,
    Query,
    Texts,
    basic_spec,
    digest,
)
from diffuse.errors import UserError

_COUNT = 1024


def open_synthetic(spec: str, query: Query) -> Dataset:
    """Each image is noise around a brightness that depends on its class.

    It has each extra field that is asked for, made from the image or the index.
    """
    match = re.fullmatch(r"synthetic:([1-9]\d*(?:x[1-9]\d*)*)(?::(\d+))?", spec)
    if not match or match[1].count("x") != len(query.kind.axes) - 1:
        example = "32x" * (len(query.kind.axes) - 1)
        raise UserError(f"Cannot read {spec!r}. Write it as in synthetic:{example}3:10.")
    splits.require_train(query)
    shape, class_count = query.shape(tuple(map(int, match[1].split("x")))), int(match[2] or 0)
    labels = np.arange(max(_COUNT, class_count), dtype=np.int32) % max(class_count, 1)

    def read_images(indices: np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *shape), np.uint8)
        for place, index in enumerate(indices.tolist()):
            noise = np.random.default_rng(index).integers(64, size=shape, dtype=np.uint8)
            images[place] = noise + 192 * int(labels[index]) // max(class_count - 1, 1)
        return images

    def read_masks(indices: np.ndarray) -> np.ndarray:
        return (read_images(indices)[..., 0] % 4).astype(np.uint16)

    def read_captions(indices: np.ndarray) -> list[Texts]:
        return [(f"noise of shade {label}",) for label in labels[indices].tolist()]

    names = tuple(map(str, range(class_count)))
    fingerprint = digest("synthetic", shape, class_count)
    info = DatasetInfo(spec, basic_spec(shape), names, fingerprint, query.kind)
    made = {"mask": (shape[:-1], "u2"), "source": (shape, "u1"), "vector": ((1,), "f4")}
    for field in sorted(made.keys() & query.extra_fields):
        info = info.with_field(field, *made[field], "synthetic")
    source = PixelSource(
        read_images,
        labels,
        decodes=False,
        masks=read_masks,
        sources=lambda indices: 255 - read_images(indices),
        vectors=np.linspace(0, 1, len(labels), dtype=np.float32)[:, None],
    )
    info = dataclasses.replace(info, masks=OWN_MASKS if "mask" in info.fields else None)
    captions = Captions(read_captions, np.ones_like(labels), "synthetic")
    return Dataset(source, info, captions=captions if "text" in query.extra_fields else None)
