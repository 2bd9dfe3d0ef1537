"""Makes a data set of encoded files, wherever they are stored.

Every file is decoded once at the start, so that a bad one cannot turn up hours into a run.
"""

import dataclasses
import hashlib
import io
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from PIL import Image

from diffuse.data import (
    decoding,
    fast_resizing,
    messages,
    ranges,
    storage,
    threads,
    tiff,
    transforms,
    volumes,
)
from diffuse.data.classes import Labelled
from diffuse.data.dataset import (
    KEEP_FLOATS,
    Captions,
    Column,
    Dataset,
    Reader,
    UnreadableError,
    column,
    digest,
)
from diffuse.data.query import Query
from diffuse.errors import UserError
from diffuse.utils.progress import Progress, warn

# Raise this when a scan holds more, or refuses more.
_SCAN_VERSION = 4
# After one bad file the check goes on a little, so that they need not be fixed one at a time.
_SECONDS_TO_FIND_MORE = 3.0


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images by index.

    Attributes:
        files: For `image`, and any `source` and `mask`, a function that returns one file's bytes.
        name: Names an image's file, for messages.
        labelled: The images' classes, and those that were left out before this point.
        stamp: Changes whenever the files may have.
        numbers: By field, an array with a row for each image.
        gaps: By index, why an image lacks some of those numbers.
        paths: Of each image inside its folder or archive.
        place: Returns the path of one field's file, if it lies in a folder.
        source_name: Names a paired image's file, where the image's name does not.
    """

    files: Mapping[str, Callable[[int], bytes]]
    name: Callable[[int], str]
    labelled: Labelled
    stamp: str
    numbers: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    gaps: Mapping[int, str] = dataclasses.field(default_factory=dict)
    captions: Captions | None = None
    paths: Sequence[str] | None = None
    place: Callable[[str, int], str | None] = lambda field, row: None
    source_name: Callable[[int], str] = lambda _: ""

    def __len__(self) -> int:
        return len(self.labelled.numbers)

    def name_of(self, field: str, row: int) -> str:
        if field == "image":
            return self.name(row)
        file = self.source_name(row) if field == "source" else ""
        return f"{file and f'{file}, '}the {field} of {self.name(row)}"


def to_dataset(images: ImageFiles, query: Query) -> Dataset:
    if query.channels not in (None, 1, 3) and not query.floats:
        raise UserError(f"Image files give 1 or 3 channels, not {query.channels}.")
    left_out, class_names = images.labelled.left_out, images.labelled.class_names
    if (left_out or images.gaps) and not query.skip_errors:
        raise messages.refusal([*left_out, *images.gaps.values()])
    reading = query.floats, "mask" in query.extra_fields, query.turn_masks, query.is_image
    key = (
        _SCAN_VERSION,
        images.stamp,
        len(images),
        list(images.files),
        query.kind.axes,
        query.is_volume,
        reading,
    )
    scan = storage.cached(key, lambda: _scan(images, query))
    bad = {**dict(scan["unreadable"]), **images.gaps}
    messages.skip_or_refuse([*left_out, *bad.values()], skip=query.skip_errors)
    if not len(rows := np.delete(np.arange(len(images)), list(bad))):
        raise UserError(f"{query.name} has no readable images.")
    for found in scan["fields"].values():
        _check_nothing_is_lost(found, query)
    whites = {
        field: {} if query.floats else _whites(scan, field, query) for field in scan["fields"]
    }
    query.report.values = " and ".join(
        ranges.describe_floats(tally["low"], tally["high"])
        if query.floats
        else ranges.describe(tally["low"], tally["high"], 0, whites["image"].get(int(w), int(w)))
        for w, tally in scan["fields"]["image"]["depths"].items()
    )
    if query.is_volume:
        query = volumes.for_files([volumes.Measures(*each) for each in scan["volumes"]], query)
    size = query.image_size or _only_size(scan["fields"]["image"]["sizes"], query)

    def decoded(field: str, *channels: int, fast: bool = False) -> Column:
        orientations, shape = scan["orientations"].get(field, {}), (*size, *channels)

        def read(row: int) -> np.ndarray:
            try:
                data, orientation = images.files[field](row), orientations.get(str(row), 1)
                if fast and orientation == 1 and not whites[field]:
                    return fast_resizing.read(data, shape)
                return _decode(data, field, shape, orientation, whites.get(field), query)
            except Exception as error:
                message = messages.unreadable(images.name_of(field, row), error)
                raise UnreadableError(message) from error

        dtype = np.uint16 if field == "mask" else np.float32 if query.floats else np.uint8
        return column(lambda index: read(int(rows[index])), shape, dtype)

    labels = images.labelled.numbers[rows]
    channels = _channels(scan["fields"]["image"], query.channels, query)
    columns = {"image": decoded("image", channels), "label": labels.__getitem__}
    fingerprint = digest(scan["content"], labels, class_names, (*size, channels))
    if query.normalise:
        fingerprint = digest(fingerprint, "normalised")
    if any(whites.values()):
        fingerprint = digest(fingerprint, whites)
    if "mask" in images.files:
        columns["mask"] = decoded("mask")
    if "source" in images.files:
        channels = _channels(scan["fields"]["source"], None, query)
        columns["source"] = decoded("source", channels)
        fingerprint = digest(fingerprint, "source", (*size, channels))
    for field, values in images.numbers.items():
        values = values[rows].astype(np.float32 if field == "vector" else np.float64)
        columns[field] = values.__getitem__
        fingerprint = digest(fingerprint, field, (digest(values), sorted(bad)))
    reader = Reader.of(len(rows), columns, decodes=True)
    if not query.floats and list(scan["fields"]["image"]["sizes"]) != [_shown(size)]:
        fast = {f: decoded(f, reader.spec()[f].shape[2], fast=True) for f in scan["fields"]}
        reader = dataclasses.replace(
            reader, fast=Reader.of(len(rows), columns | fast, decodes=True)
        )
    info = query.info(
        reader,
        digest(fingerprint, "floats") if query.floats else fingerprint,
        class_names,
        has_missing=scan["has_nan"] or any(any(np.less(each[0], size)) for each in scan["volumes"]),
        skipped=len(left_out) + len(bad),
        mask_ids_vary=scan["mask_ids_vary"],
    )
    names = images.paths and [images.paths[row] for row in rows.tolist()]
    return Dataset(reader, info, images.captions and images.captions.subset(rows), names)


def _decode(
    data: bytes,
    field: str,
    shape: tuple[int, ...],
    orientation: int,
    whites: Mapping[float, float] | None,
    query: Query,
) -> np.ndarray:
    if field == "mask" or query.floats:
        values = (_mask if field == "mask" else _floats)(data, query)[0]
        if query.is_volume and field == "mask":
            return volumes.centred(values, shape, 0)
        if query.is_volume:
            return volumes.fitted(values, shape[:3], normalise=query.normalise)
        crop = transforms.crop_masks if field == "mask" else transforms.crop_floats
        return crop(tiff.upright(values, orientation), *shape[:2]) if query.is_image else values
    image = decoding.decode(data, whites)
    if orientation != 1:
        image = Image.fromarray(tiff.upright(np.asarray(image), orientation))
    return transforms.to_array(image, shape)


def _floats(data: bytes, query: Query) -> tuple[np.ndarray, decoding.Facts]:
    if query.is_image:
        return decoding.decode_floats(data)
    if query.is_volume and not data.startswith(np.lib.format.MAGIC_PREFIX):
        values, spacing, is_sample = volumes.read_nifti(data)
        values, facts = decoding.as_floats(values, decoding.facts_of(values, values.shape[-1], 1))
        std = 0.0 if is_sample else float(np.nanstd(values, dtype=np.float64))
        return values, dataclasses.replace(facts, spacing=spacing, std=std)
    values = np.load(io.BytesIO(data), allow_pickle=False)
    if values.dtype.kind not in "buif":
        raise ValueError(f"its values are {values.dtype}")
    values = values.reshape(query.array_shape(values.shape))
    return decoding.as_floats(values, decoding.facts_of(values, values.shape[-1], 1))


def _mask(data: bytes, query: Query) -> decoding.Mask:
    if query.is_image:
        return decoding.decode_mask(data, as_classes="mask" in query.extra_fields)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return decoding.Mask(decoding.as_ids(np.load(io.BytesIO(data), allow_pickle=False)), False)
    return decoding.Mask(volumes.read_nifti(data).ids(), False)


class _Tally(TypedDict):
    """Some images: how many, the first one's name, and the extremes of their values."""

    count: int
    first: str
    low: float
    high: float


_Tallies = dict[str, dict[str, _Tally]]
"""One field's files, by `channels`, `sizes`, `warnings` and `losses`. `depths` has them by their
value of white, and `dark` those that stay far below it."""


class _Scan(TypedDict):
    """Plain JSON, for the cache. `orientations` are those of masks and sources, by row."""

    content: str
    unreadable: list[tuple[int, str]]
    fields: dict[str, _Tallies]
    mask_ids_vary: bool
    orientations: dict[str, dict[str, int]]
    has_nan: bool
    volumes: list[volumes.Measures]


class _Checked(NamedTuple):
    """What one example's files hold."""

    content: bytes
    facts: dict[str, decoding.Facts]
    orientations: dict[str, int]
    is_renumbered: bool
    palette: dict[int, bytes]


def _scan(images: ImageFiles, query: Query) -> _Scan:
    groups = "channels", "sizes", "depths", "dark", "warnings", "losses"
    fields: dict[str, _Tallies] = {
        f: {group: {} for group in groups} for f in ("image", "source") if f in images.files
    }
    scan = _Scan(
        content="",
        unreadable=[],
        fields=fields,
        mask_ids_vary=False,
        orientations={},
        has_nan=False,
        volumes=[],
    )
    deadline, content, palette = math.inf, hashlib.sha256(), dict[int, bytes]()
    with Progress("Checking images", len(images)) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        batches = threads.ordered_map(
            lambda rows: [_check(images, row, fields, query) for row in rows],
            threads.chunks(0, len(images), 32),
        )
        for row, checked in enumerate(checked for batch in batches for checked in batch):
            progress.update(row + 1)
            if time.monotonic() > deadline:
                raise messages.refusal([message for _, message in scan["unreadable"]])
            if isinstance(checked, str):
                scan["unreadable"].append((row, checked))
                if not query.skip_errors:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_MORE)
                continue
            content.update(checked.content)
            for field, facts in checked.facts.items():
                _count(fields[field], facts, images.name_of(field, row))
            own = checked.facts["image"]
            scan["has_nan"] |= own.has_nan
            scan["volumes"] += [volumes.Measures(own.size, own.spacing, own.std)] * query.is_volume
            for field, orientation in checked.orientations.items():
                if orientation != 1:
                    scan["orientations"].setdefault(field, {})[str(row)] = orientation
            # A PNG optimiser gives each file a different palette.
            clashes = [palette.setdefault(n, rgb) != rgb for n, rgb in checked.palette.items()]
            scan["mask_ids_vary"] |= checked.is_renumbered or any(clashes)
    scan["content"] = content.hexdigest()
    return scan


def _check(
    images: ImageFiles, row: int, so_far: Mapping[str, _Tallies], query: Query
) -> _Checked | str:
    """Returns a message if one of the example's files cannot be read."""
    hashed, facts, orientations = hashlib.sha256(), dict[str, decoding.Facts](), dict[str, int]()
    is_renumbered, palette, data = False, {}, {}
    try:
        for field, tallies in so_far.items():
            data[field], seen = images.files[field](row), tallies["depths"].get("255")
            if query.floats:
                facts[field] = _floats(data[field], query)[1]
            else:
                is_range_full = seen is not None and (seen["low"], seen["high"]) == (0, 255)
                facts[field] = decoding.inspect(data[field], quick=is_range_full)
            hashed.update(data[field])
            if field == "source":
                sizes = facts["image"].size, facts[field].size
                orientations[field] = _orientation(data["image"], data[field], *sizes, query)
                hashed.update(b"turned" * (orientations[field] != 1))
            hashed.update(b"read again" * facts[field].is_unusual)
        if (field := "mask") in images.files:
            ids, is_renumbered = _mask(mask := images.files[field](row), query)
            orientations[field] = _orientation(
                data["image"], mask, facts["image"].size, ids.shape, query
            )
            hashed.update(tiff.upright(ids, orientations[field]).tobytes())
            palette = decoding.palette(mask)
    except Exception as error:  # Damaged files raise errors of almost every type.
        return messages.unreadable(images.name_of(field, row), error)
    return _Checked(hashed.digest(), facts, orientations, is_renumbered, palette)


def _orientation(
    image: bytes, partner: bytes, image_size: tuple[int, ...], size: tuple[int, ...], query: Query
) -> int:
    """Returns the EXIF orientation that lines a mask or paired image up with its image."""
    orientation = 1 if query.turn_masks is False else decoding.orientation(image)
    if orientation not in range(2, 9) or decoding.orientation(partner) != 1:
        orientation = 1
    elif orientation >= 5 and size[0] != size[1]:  # The size tells which way up it was made.
        orientation = 1 if size == image_size else orientation
    elif query.turn_masks is None:
        raise ValueError(
            f"the image has the EXIF orientation {orientation}, and this has none. If it was made "
            f"from the stored pixels, set {messages.option('turn_masks', True)}. If from the "
            "upright image, set it to False"
        )
    if (size[::-1] if orientation >= 5 else size) != image_size:
        raise ValueError(f"it is {_shown(size)}, and the image is {_shown(image_size)}")
    return orientation


def _shown(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def _count(tallies: _Tallies, facts: decoding.Facts, name: str) -> None:
    keys: dict[str, Sequence[object]] = {
        "channels": [facts.channels],
        "sizes": [_shown(facts.size)] * (len(tallies["sizes"]) < 2),
        "depths": [facts.white],
        "dark": [facts.white] * ranges.is_dark(facts.high, facts.white),
        "warnings": facts.warnings,
        "losses": facts.losses,
    }
    for group, key in ((each, str(key)) for each in keys for key in keys[each]):
        empty = _Tally(count=0, first=name, low=math.inf, high=-math.inf)
        tally = tallies[group].setdefault(key, empty)
        tally["count"] += 1
        tally["low"], tally["high"] = min(tally["low"], facts.low), max(tally["high"], facts.high)


def _check_nothing_is_lost(found: _Tallies, query: Query) -> None:
    for loss, tally in found["losses"].items() if query.channels is None else ():
        raise UserError(
            f"{_which(tally)} has {loss}, and only the first would be read. "
            + ("Save a file for each" if query.floats else KEEP_FLOATS)
            + f". To take the first 1 or 3 channels, set {messages.option('channels', 1)}."
        )
    for warning, tally in found["warnings"].items():
        warn(f"{_which(tally)} {warning}.")
    depths = found["depths"]
    for tally in depths.values() if query.floats else ():
        ranges.check_float32_resolves(_which(tally), tally["low"], tally["high"])
    if query.floats and not query.white and "255" in depths and len(depths) > 1:
        raise UserError(
            f"{' and '.join(map(_which, depths.values()))} differ in bit depth, and floats are "
            "never rescaled. Save all in one type. If they are in the same units, state their "
            f"common white, as in {messages.option('white', 65535)}."
        )


def _whites(scan: _Scan, field: str, query: Query) -> dict[float, float]:
    """Maps the white of each bit depth to the one that is used, where they differ."""
    found, whites = scan["fields"][field], dict[float, float]()
    are_bytes = all(set(each["depths"]) == {"255"} for each in scan["fields"].values())
    is_any_dark = any(each["dark"] == each["depths"] for each in scan["fields"].values())
    for key, tally in found["depths"].items():
        native, dark = int(key), found["dark"].get(key)
        is_all = dark is not None and dark["count"] == tally["count"]
        # Beside deeper or darker files, the stated white is not meant for ordinary photos.
        if query.white and (native != 255 or is_all or (are_bytes and not is_any_dark)):
            whites[native] = query.white
        # A dark 8-bit photo is a night scene. One hot pixel makes a 12-bit file look bright.
        elif dark and (is_all or (native > 255 and 2 * dark["count"] >= tally["count"])):
            whites[native] = ranges.white_of_dark(
                _which(dark), dark["low"], dark["high"], native, is_all=is_all
            )
    return {native: float(white) for native, white in whites.items() if white != native}


def _which(tally: _Tally) -> str:
    return tally["first"] + (f" (and {tally['count'] - 1:,} more)" * (tally["count"] > 1))


def _channels(tallies: _Tallies, wanted: int | None, query: Query) -> int:
    """Grey and colour are turned into each other, but the channels of floats never are."""
    found = {int(count): tally["first"] for count, tally in tallies["channels"].items()}
    if query.floats and len({*found, wanted or min(found)}) > 1:
        examples = " and ".join(f"{name} has {count}" for count, name in found.items())
        fix = "Give all files the same number" if len(found) > 1 else "Leave channels unset"
        raise UserError(f"The channels of float data are never converted: {examples}. {fix}.")
    return wanted or max(found)


def _only_size(sizes: dict[str, _Tally], query: Query) -> tuple[int, ...]:
    if len(sizes) > 1:
        examples = " and ".join(f"{tally['first']} is {size}" for size, tally in sizes.items())
        if not query.is_image:
            cut = " Or set aux.length, for windows of each." * query.has_time
            raise UserError(
                f"The examples differ in shape: {examples}. Crop or pad them to one.{cut}"
            )
        raise UserError(
            f"The images of {query.name} differ in size: {examples}. Choose one with --image_size, "
            "or aux.image_size in a config."
        )
    return tuple(int(side) for side in next(iter(sizes)).split("x") if side)
