"""Makes a data set of image files, wherever they are stored, after checking every one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from diffuse.data import decoding, floats, masks, storage, survey, tiff
from diffuse.data.dataset import (
    Dataset,
    DatasetInfo,
    PixelSource,
    Query,
    UnreadableError,
    basic_spec,
    digest,
)
from diffuse.data.survey import ImageFiles, complaint, refusal
from diffuse.errors import UserError

# Raise this when a survey holds more, or refuses more.
_SURVEY_VERSION = 2


def open_image_files(images: ImageFiles, query: Query) -> Dataset:
    if query.channels not in (None, 1, 3) and not query.floats:
        raise UserError(f"Image files give 1 or 3 channels, not {query.channels}.")
    if (images.left_out or images.faults) and not query.skip_errors:
        raise refusal([*images.left_out, *images.faults.values()])
    reading: tuple = query.floats, images.read_source is not None, "mask" in query.extra_fields
    reading += () if query.is_image else (len(query.kind.axes),)
    key = "survey", _SURVEY_VERSION, images.stamp, len(images.labels), reading, query.turn_masks
    found = storage.remembered(key, lambda: survey.take(images, query))
    faults = {**dict(found["unreadable"]), **images.faults}
    problems = [*images.left_out, *faults.values()]
    survey.skip_or_refuse(problems, query)
    rows = np.delete(np.arange(len(images.labels)), list(faults))
    if not len(rows):
        raise UserError(f"{query.name} has no readable images.")
    whites = survey.review(found, query)

    fields, name = found["fields"], query.name
    size = query.size or _only_size(fields["image"]["sizes"], query)
    shape = *size, _channels(fields["image"], query.channels, query)

    def reader(
        field: str, read: Callable[[int], np.ndarray], shape: tuple[int, ...], dtype: type
    ) -> Callable[[np.ndarray], np.ndarray]:
        def read_rows(indices: np.ndarray) -> np.ndarray:
            values: np.ndarray = np.empty((len(indices), *shape), dtype)
            for place, row in enumerate(rows[indices].tolist()):
                try:
                    values[place] = read(row)
                except Exception as error:
                    raise UnreadableError(complaint(images.name_of(field, row), error)) from error
            return values

        return read_rows

    def turned(field: str, row: int, values: np.ndarray) -> np.ndarray:
        return tiff.upright(values, found["turns"].get(field, {}).get(str(row), 1))

    def pictures(
        field: str, read: Callable[[int], bytes], shape: tuple[Any, ...]
    ) -> Callable[[np.ndarray], np.ndarray]:
        def crop(row: int) -> np.ndarray:
            if not query.is_image:
                return floats.decode(read(row), query)[0]
            if query.floats:
                return floats.centre_crop(
                    turned(field, row, floats.decode(read(row))[0]), *shape[:2]
                )
            image = decoding.decode(read(row), whites[field])
            if field in found["turns"]:
                image = Image.fromarray(turned(field, row, np.asarray(image)))
            return decoding.to_array(image, shape)

        return reader(field, crop, shape, np.float32 if query.floats else np.uint8)

    def crop_mask(row: int) -> np.ndarray:
        ids = turned("mask", row, images.mask(row, query).ids)
        return masks.centre_crop(ids, *size) if query.is_image else ids

    labels = images.labels[rows]
    fingerprint = digest(found["content"], labels, images.class_names, shape)
    if any(whites.values()):
        fingerprint = digest(fingerprint, whites)
    info = DatasetInfo(
        name, basic_spec(shape), images.class_names, fingerprint, query.kind, skipped=len(problems)
    )
    source = PixelSource(pictures("image", images.read, shape), labels, decodes=True)
    if images.read_mask:
        source = dataclasses.replace(source, masks=reader("mask", crop_mask, size, np.uint16))
        info = dataclasses.replace(info.masked(), mask_ids_vary=found["mask_ids_vary"])
    if images.read_source:
        own = *size, _channels(fields["source"], None, query)
        source = dataclasses.replace(source, sources=pictures("source", images.read_source, own))
        info = info.with_field("source", own, np.uint8, own)
    if images.vectors is not None:
        source = dataclasses.replace(source, vectors=images.vectors[rows])
        info = info.with_field(
            "vector", images.vectors.shape[1:], np.float32, (digest(source.vectors), sorted(faults))
        )
    custom = {field: values[rows] for field, values in images.custom.items()}
    source = dataclasses.replace(source, custom={f: v.__getitem__ for f, v in custom.items()})
    for field, values in custom.items():
        info = info.with_field(
            field, values.shape[1:], values.dtype, (digest(values), sorted(faults))
        )
    captions = images.captions and images.captions.subset(rows)
    names = images.paths and [images.paths[row] for row in rows.tolist()]
    info = info.as_floats() if query.floats else info
    return Dataset(source, info, captions=captions, names=names)


def _channels(pictures: survey.Pictures, wanted: int | None, query: Query) -> int:
    """Grey and colour are turned into each other, but the channels of floats never are."""
    found = {int(count): name for count, name in pictures["channels"].items()}
    if query.floats and len({*found, wanted or min(found)}) > 1:
        examples = " and ".join(f"{name} has {count}" for count, name in found.items())
        fix = "Give all files the same number" if len(found) > 1 else "Leave channels unset"
        raise UserError(f"The channels of float data are never converted: {examples}. {fix}.")
    return wanted or max(found)


def _only_size(sizes: dict[str, str], query: Query) -> tuple[int, ...]:
    if len(sizes) > 1:
        examples = " and ".join(f"{file} is {size}" for size, file in sizes.items())
        if not query.is_image:
            raise UserError(f"The examples differ in shape: {examples}. Crop or pad them to one.")
        raise UserError(
            f"The images of {query.name} differ in size: {examples}. Choose one with --image_size, "
            "or aux.image_size in a config."
        )
    return tuple(int(side) for side in next(iter(sizes)).split("x") if side)
