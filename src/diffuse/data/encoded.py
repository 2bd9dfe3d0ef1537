"""Makes a data set of image files, wherever they are stored, after checking every one."""

import dataclasses
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffuse.data import decoding, masks, storage, threads
from diffuse.data.dataset import (
    Dataset,
    DatasetInfo,
    PixelSource,
    Query,
    UnreadableError,
    digest,
)
from diffuse.errors import UserError
from diffuse.progress import Progress, say

# After one bad file the check goes on a little, so that they need not be mended one at a time.
_SECONDS_TO_FIND_MORE = 3.0


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images by index.

    Attributes:
        read: Returns the bytes of one file.
        name: Says which file that is, for messages.
        stamp: Changes whenever the files may have.
        left_out: A message for each image that was dropped before this point.
        read_mask: Returns the bytes of an image's mask, for data that has masks.
    """

    read: Callable[[int], bytes]
    name: Callable[[int], str]
    labels: np.ndarray
    class_names: tuple[str, ...]
    stamp: str
    left_out: Sequence[str] = ()
    read_mask: Callable[[int], bytes] | None = None


def open_image_files(images: ImageFiles, query: Query) -> Dataset:
    if query.channels not in (None, 1, 3):
        raise UserError(f"Image files give 1 or 3 channels, not {query.channels}.")
    if images.left_out and not query.skip_errors:
        raise _refusal(images.left_out)
    survey = storage.remembered(
        ("survey", images.stamp, len(images.labels)), lambda: _survey(images, query)
    )
    problems = [*images.left_out, *(message for _, message in survey["unreadable"])]
    if problems and not query.skip_errors:
        raise _refusal(problems)
    rows = np.delete(np.arange(len(images.labels)), [row for row, _ in survey["unreadable"]])
    if not len(rows):
        raise UserError(f"{query.name} has no readable images.\n{_listing(problems)}".strip())
    if problems:
        say(f"warning: Skipped {len(problems)} of the images.\n{_listing(problems)}")

    height, width = query.size or _only_size(survey["sizes"], query.name)
    shape = height, width, query.channels or (3 if survey["colour"] else 1)

    def read_images(indices: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(indices), *shape), np.uint8)
        for place, row in enumerate(rows[indices].tolist()):
            try:
                pixels[place] = decoding.to_array(decoding.decode(images.read(row)), shape)
            except Exception as error:
                raise UnreadableError(_complaint(images.name(row), error)) from error
        return pixels

    def read_masks(indices: np.ndarray) -> np.ndarray:
        ids = np.empty((len(indices), height, width), np.uint16)
        for place, row in enumerate(rows[indices].tolist()):
            try:
                ids[place] = masks.centre_crop(_mask(images, row), height, width)
            except Exception as error:
                name = f"the mask of {images.name(row)}"
                raise UnreadableError(_complaint(name, error)) from error
        return ids

    labels = images.labels[rows]
    fingerprint = digest(survey["content"], labels, images.class_names, shape)
    info = DatasetInfo(query.name, shape, images.class_names, fingerprint, skipped=len(problems))
    source = PixelSource(read_images, labels, decodes=True, masks=read_masks)
    return Dataset(source, info.masked() if images.read_mask else info)


def _mask(images: ImageFiles, row: int) -> np.ndarray:
    assert images.read_mask
    return masks.decode(images.read_mask(row))


def _survey(images: ImageFiles, query: Query) -> dict[str, Any]:
    """Decodes everything now, so that a bad file cannot turn up hours into a run."""

    def look_at(row: int) -> tuple[bytes, tuple[int, int], bool] | str:
        name = images.name(row)
        try:
            data = images.read(row)
            hashed, (size, colour) = hashlib.sha256(data), decoding.inspect(data)
            if images.read_mask:
                name = f"the mask of {name}"
                if (ids := _mask(images, row)).shape != size:
                    sizes = ("x".join(map(str, sides)) for sides in (ids.shape, size))
                    raise ValueError("it is {}, and the image is {}".format(*sizes))
                hashed.update(ids.tobytes())
            return hashed.digest(), size, colour
        except Exception as error:  # Damaged files raise errors of almost every type.
            return _complaint(name, error)

    count, done, deadline = len(images.labels), 0, math.inf
    content, colour = hashlib.sha256(), False
    sizes: dict[tuple[int, int], str] = {}
    unreadable: list[tuple[int, str]] = []
    with Progress("Checking images", count) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        groups = threads.chunks(0, count, 32)
        for findings in threads.ordered_map(lambda rows: [look_at(r) for r in rows], groups):
            for row, finding in enumerate(findings, done):
                if isinstance(finding, str):
                    unreadable.append((row, finding))
                    continue
                content.update(finding[0])
                colour |= finding[2]
                if len(sizes) < 2 and finding[1] not in sizes:
                    sizes[finding[1]] = images.name(row)
            done += len(findings)
            progress.update(done)
            if unreadable and not query.skip_errors:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_MORE)
                if time.monotonic() > deadline:
                    raise _refusal([message for _, message in unreadable])
    return {
        "content": content.hexdigest(),
        "colour": colour,
        "sizes": [(*size, name) for size, name in sizes.items()],
        "unreadable": unreadable,
    }


def _only_size(sizes: list[Any], name: str) -> tuple[int, int]:
    if len(sizes) > 1:
        examples = " and ".join(f"{file} is {height}x{width}" for height, width, file in sizes)
        raise UserError(
            f"The images of {name} differ in size: {examples}. Choose one with --image_size, "
            "or aux.image_size in a config."
        )
    return sizes[0][0], sizes[0][1]


def _complaint(name: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read {name}: {reason.rstrip('.')}."


def _listing(problems: Sequence[str], most: int = 10) -> str:
    more = [f"… and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join([*problems[:most], *more])


def _refusal(problems: Sequence[str]) -> UserError:
    return UserError(
        f"{_listing(problems)}\nRepair or remove such images, or leave them out with "
        "--on_error=skip (in a config, the data's on_error field)."
    )
