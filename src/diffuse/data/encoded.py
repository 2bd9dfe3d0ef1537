"""Makes a data set of image files, wherever they are stored, after checking every one."""

import numpy as np

from diffuse.data import account, decoding, masks, storage, survey
from diffuse.data.dataset import Dataset, DatasetInfo, PixelSource, Query, UnreadableError, digest
from diffuse.data.survey import ImageFiles, complaint, listing, refusal
from diffuse.errors import UserError


def open_image_files(images: ImageFiles, query: Query) -> Dataset:
    if query.floats:
        raise UserError(f"{query.name} cannot be read as floats. Save it as a .npz.")
    if query.channels not in (None, 1, 3):
        raise UserError(f"Image files give 1 or 3 channels, not {query.channels}.")
    if images.left_out and not query.skip_errors:
        raise refusal(images.left_out)
    found = storage.remembered(
        ("survey", images.stamp, len(images.labels)), lambda: survey.take(images, query)
    )
    problems = [*images.left_out, *(message for _, message in found["unreadable"])]
    if problems and not query.skip_errors:
        raise refusal(problems)
    rows = np.delete(np.arange(len(images.labels)), [row for row, _ in found["unreadable"]])
    if not len(rows):
        raise UserError(f"{query.name} has no readable images.\n{listing(problems)}".strip())
    if problems:
        account.warn(f"Skipped {len(problems)} of the images.\n{listing(problems)}")
    survey.report(found, query)

    height, width = query.size or _only_size(found["sizes"], query.name)
    shape = height, width, query.channels or (3 if found["colour"] else 1)

    def read_images(indices: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(indices), *shape), np.uint8)
        for place, row in enumerate(rows[indices].tolist()):
            try:
                pixels[place] = decoding.to_array(decoding.decode(images.read(row)), shape)
            except Exception as error:
                raise UnreadableError(complaint(images.name(row), error)) from error
        return pixels

    def read_masks(indices: np.ndarray) -> np.ndarray:
        ids = np.empty((len(indices), height, width), np.uint16)
        for place, row in enumerate(rows[indices].tolist()):
            try:
                ids[place] = masks.centre_crop(images.mask(row), height, width)
            except Exception as error:
                name = f"the mask of {images.name(row)}"
                raise UnreadableError(complaint(name, error)) from error
        return ids

    labels = images.labels[rows]
    fingerprint = digest(found["content"], labels, images.class_names, shape)
    info = DatasetInfo(query.name, shape, images.class_names, fingerprint, skipped=len(problems))
    source = PixelSource(read_images, labels, decodes=True, masks=read_masks)
    return Dataset(source, info.masked() if images.read_mask else info)


def _only_size(sizes: dict[str, str], name: str) -> tuple[int, int]:
    if len(sizes) > 1:
        examples = " and ".join(f"{file} is {size}" for size, file in sizes.items())
        raise UserError(
            f"The images of {name} differ in size: {examples}. Choose one with --image_size, "
            "or aux.image_size in a config."
        )
    height, width = next(iter(sizes)).split("x")
    return int(height), int(width)
