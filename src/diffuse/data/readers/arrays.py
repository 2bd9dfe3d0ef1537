"""Makes a data set of named arrays, whose first axis counts the examples."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import (
    captions,
    classes,
    decoding,
    messages,
    ranges,
    splits,
    storage,
    transforms,
    volumes,
    windows,
)
from diffuse.data.dataset import (
    KEEP_FLOATS,
    Captions,
    Column,
    Dataset,
    FloatDataError,
    Reader,
    column,
    digest,
)
from diffuse.data.query import KIND_FIELDS, Query
from diffuse.data.readers import array_keys, lazy
from diffuse.data.readers.lazy import Array
from diffuse.data.recordings import Recording
from diffuse.errors import UserError
from diffuse.utils import files

# An array up to this size is held in memory, where a batch costs one copy.
IN_MEMORY_BYTES = 32 * 2**20
_LAYOUTS = ("NHW", "NHWC", "NCHW")


def to_dataset(
    arrays: Mapping[str, Array],
    path: epath.Path,
    query: Query,
    *,
    recording: Recording | None = None,
    stamp: str | None = None,
    decodes: bool = False,
) -> Dataset:
    """`arrays` has the keys of a `.npz`.

    Args:
        recording: Says that the rows of the images, masks and sources are steps in time. If an
            example has a time axis, the other arrays have a row for each sequence.
        stamp: Slow checks are cached until it changes, or by default until `path` does. If it is
            empty, they are not cached.
        decodes: Whether the arrays are slow to read.
    """
    keys, is_split = array_keys.choose(list(arrays), query)
    texts = keys.pop("texts", None)
    stamp = storage.stamp([path]) if stamp is None else stamp
    found = {role: _Named(arrays[key], key, stamp, query.name) for role, key in keys.items()}
    stated = {name: found[name].whole.tolist() for name in KIND_FIELDS if name in found}
    if stated.get("normalised"):
        query = dataclasses.replace(query, normalise=None)
    query = query.fitted(normalised=query.normalise).fitted(**stated)
    of_rows = query
    if query.has_time and (recording := recording or _as_steps(found, query)):
        step = kinds.Image() if query.is_video else kinds.Array(query.kind.axes[1:])
        of_rows = dataclasses.replace(query, kind=step)
    stored, paired = found["images"], found.get("sources")
    if not stored.is_real:
        raise UserError(f"{query.name} holds values of type {stored.dtype}. Save real numbers.")
    if of_rows is query:
        layout, count = _layout(stored.shape, found.get("layout"), query), stored.shape[0]
    elif recording:
        layout, count = "NHWC"[: len(stored.shape)] * query.is_video, len(recording.sequences) - 1
    for _, block in stored.blocks() if "no_data" in found else ():
        with refusing(query.name):
            ranges.check_no_data(block, found["no_data"].whole)
    labelled = _labelled(found, count, query, is_split=is_split)
    labels = np.zeros(count, np.int32)
    labels[labelled.rows] = labelled.numbers

    def scaling(array: _Named) -> Query:
        """Beside deeper values, the stated white is not meant for bytes."""
        are_mixed = paired and paired.dtype != stored.dtype
        is_exempt = are_mixed and array.dtype == np.uint8 and array.scan.high > 1
        return dataclasses.replace(of_rows, white=None) if is_exempt else of_rows

    try:
        if query.is_tokens:
            query, images = _tokens(stored, query, as_steps=of_rows is not query)
        else:
            images = _examples(stored, layout, scaling(stored))
    except FloatDataError as error:
        if query.is_video:
            fix = f"To keep the values as they are, set {messages.option('floats')}"
            raise FloatDataError(str(error).replace(KEEP_FLOATS, fix)) from None
        raise
    query.report.values, decodes = images.values, decodes or images.decodes
    columns = {"image": images.read, "label": labels.__getitem__}
    names = labelled.class_names
    fingerprint = digest(images.content, stored.shape, layout, labels, names, images.shape)
    if "masks" in found:
        columns["mask"] = _masks(found["masks"], stored.shape[0], images)
        fingerprint = digest(fingerprint, found["masks"].scan.content)
    if paired:
        layout = _source_layout(paired, layout, (stored.shape[0], *images.size))
        of_sources = dataclasses.replace(scaling(paired), name=paired.name, channels=None)
        sources = _examples(paired, layout, of_sources)
        columns["source"], decodes = sources.read, decodes or sources.decodes
        fingerprint = digest(fingerprint, "source", (sources.content, layout, sources.shape))
    if "vectors" in found:
        vectors = _vectors(found["vectors"], count)
        columns["vector"], fingerprint = vectors.__getitem__, digest(fingerprint, "vector", vectors)
    for field in query.custom_fields:
        if array := found.get(f"field:{field}"):
            columns[field] = _custom(array, count)
            content = array.scan.content, array.shape, array.dtype.str
            fingerprint = digest(fingerprint, field, content)

    reader = Reader.of(count, columns, decodes=decodes)
    ids_vary = {"masks", "mask_ids_vary"} <= found.keys() and found["mask_ids_vary"].whole.any()
    info = query.info(
        reader,
        digest(fingerprint, "floats") if query.floats else fingerprint,
        names,
        has_missing=images.has_missing,
        skipped=len(labelled.left_out),
        mask_ids_vary=bool(ids_vary),
        path=os.fspath(path),
    )
    dataset = Dataset(reader, info, _captions(arrays, texts, count, query) if texts else None)
    if "names" in found and found["names"].shape == (count,):
        dataset.names = found["names"].whole.astype(str).tolist()
    dataset = dataset if len(labelled.rows) == count else dataset.subset(labelled.rows)
    if recording and query.has_time:
        return windows.cut(dataset, recording, query)
    return dataclasses.replace(dataset, recording=recording)


def _as_steps(found: dict[str, "_Named"], query: Query) -> Recording | None:
    """Gives the images, masks and sources a row for each step, unless each row is one example."""
    shape, rank = found["images"].shape, len(query.kind.axes)
    if query.is_tokens:
        is_one = len(shape) == rank
    elif len(shape) == rank and query.is_video:  # It may be several with no axis of channels.
        is_one = shape[-1] <= 4 or (bool(query.length) and shape[-1] < min(shape[1:3]))
    elif len(shape) == rank:
        is_one = bool(query.length) and not (query.channels == 1 < shape[-1])
        if is_one and shape[1] == query.length != query.channels and shape[1] > 4:
            raise UserError(
                f"{query.name} has the shape {shape}: one recording of {shape[1]} channels, or "
                f"{shape[0]} series. For the first, set {messages.option('channels', shape[1])}. "
                "For the second, set it to 1."
            )
        if not query.length and shape[1] <= 4 and shape[0] >= 1000:
            raise UserError(
                f"{query.name} has the shape {shape}, which looks like one recording. Say how "
                "many steps make an example, with aux.length (--length in a command). If it is "
                f"{shape[0]:,} short series, save it as {(*shape, 1)}."
            )
    else:
        is_one = len(shape) == rank - 1
    if is_one and all(shape):
        return Recording.of(shape[:1])
    with refusing(f"{query.name}, whose first axis counts the examples"):
        query.array_shape(shape[1:])
    if not shape[0] or (query.length in (None, shape[1]) and not query.is_video):
        return None
    for role in found.keys() & {"images", "masks", "sources"}:
        if found[role].shape[:2] != shape[:2]:
            raise found[role].misfit(f"an array whose shape begins {shape[:2]}")
        found[role] = found[role].steps()
    return Recording.of(shape[1:2] * shape[0], length=shape[1])


class _Scan(NamedTuple):
    content: str
    low: float
    high: float
    has_nan: bool


class _Named:
    """An array, with its name for messages."""

    def __init__(self, array: Array, key: str, stamp: str, data_name: str) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.name, self.is_real = f"`{key}` in {data_name}", array.dtype.kind in "buif"
        self._stamp, self._key, self._data_name = stamp, key, data_name

    def steps(self) -> "_Named":
        return _Named(lazy.steps_of(self.array), self._key, self._stamp, self._data_name)

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((rows, self.array[rows]) for rows in lazy.row_groups(self.array))

    @functools.cached_property
    def whole(self) -> np.ndarray:
        storage.check_entry_size(math.prod(self.shape) * self.dtype.itemsize)
        values = np.asarray(self.array[np.arange(self.shape[0]) if self.shape else ()])
        if values.dtype.kind != "S":
            return values
        cells = values.ravel().tolist()
        texts = {data: files.decode_text(data, self.name) for data in set(cells)}
        return np.array([texts[data] for data in cells], str).reshape(values.shape)

    @functools.cached_property
    def scan(self) -> _Scan:
        """The hash of its values, and the extremes of those that are not NaN."""

        def find() -> _Scan:
            content, extremes, has_nan = hashlib.sha256(), list[float](), False
            for _, block in self.blocks():
                content.update(np.ascontiguousarray(block).data)
                extremes += ranges.extremes(block)
                has_nan = has_nan or bool(np.isnan(block.min()))
            return _Scan(content.hexdigest(), *ranges.extremes(np.array(extremes)), has_nan)

        key = "extremes", self._stamp, self._key
        return _Scan(*storage.cached(key, find)) if self._stamp else find()

    def check_finite(self, name: str, *, takes_nan: bool = False) -> None:
        _, low, high, has_nan = self.scan
        if takes_nan and math.isnan(low):
            raise UserError(f"{name} holds nothing but NaN. Check how it was saved.")
        is_fine = ranges.are_finite([low, high]).all() and (takes_nan or not has_nan)
        for rows, block in () if is_fine else self.blocks():
            if len(bad := np.argwhere(~ranges.are_finite(block) & ~(np.isnan(block) & takes_nan))):
                fix = (
                    "infinite values. Replace them, or mark them as missing with NaN"
                    if takes_nan
                    else "NaN or infinite values. Fill them in, or remove such examples"
                )
                raise UserError(
                    f"Example {rows[bad[0, 0]]} of {name} (counting from 0) holds {fix}."
                )

    def misfit(self, wanted: str) -> UserError:
        return UserError(f"{self.name} is {self.dtype} of shape {self.shape}. Save {wanted}.")


@contextlib.contextmanager
def refusing(name: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise UserError(f"Cannot read {name}: {error}.") from error


def _layout(shape: tuple[int, ...], given: _Named | None, query: Query) -> str:
    """It is empty for examples that are not images, which are read as they are stored."""
    name, channels = query.name, query.channels
    if not query.is_image:
        if not any(shape[:1]):
            raise UserError(f"{name} has the shape {shape}. Its first axis must count examples.")
        return ""
    if given:
        if (stated := str(given.whole).upper()) not in _LAYOUTS or len(stated) != len(shape):
            raise UserError(f"The layout {stated!r} of {name} does not fit its shape, {shape}.")
        return stated
    if len(shape) not in (3, 4) or 0 in shape:
        raise UserError(f"{name} has shape {shape}. Images must be NHW, NHWC or NCHW.")
    candidates = likely_layouts(shape)
    if (
        len(candidates) != 1
        and len(shape) == 4
        and (shape[1] == channels) != (shape[3] == channels)
    ):
        candidates = {"NHWC" if shape[3] == channels else "NCHW"}
    if not candidates and len(shape) == 4 and query.floats:
        # Fields often have five channels or more, on a grid that is not square.
        if shape[3] < min(shape[1:3]):
            candidates = {"NHWC"}
        elif 4 * shape[1] <= min(shape[2:]):
            candidates = {"NCHW"}
    if len(candidates) != 1:
        raise UserError(
            f"The layout of {name} is ambiguous: its shape is {shape}. State it, as in "
            "np.savez(path, images=images, layout='NHWC'). NHW and NCHW also work."
            + " If it is one example, give the folder that holds them all."
            * (len(shape) == 3)
        )
    return candidates.pop()


def likely_layouts(shape: tuple[int, ...]) -> set[str]:
    """Channels are usually few, and images often square."""
    if len(shape) == 3:
        # With such a last axis, it could as well be one HWC image.
        is_thin = 4 * shape[2] <= min(shape[:2]) and (shape[2] <= 4 or shape[0] == shape[1])
        return set() if shape[2] in (1, 3) or is_thin else {"NHW"}
    _, first, middle, last = shape
    evidence = {
        "NHWC": last <= 4 < first or first == middle != last,
        "NCHW": first <= 4 < last or last == middle != first,
    }
    return {layout for layout, is_likely in evidence.items() if is_likely}


def _source_layout(stored: _Named, image_layout: str, size: tuple[int, ...]) -> str:
    """`size` is the images' count and sides. Where it leaves the layout open, theirs is used."""
    for layout in (image_layout, "NHWC", "NCHW", "NHW") if image_layout else [""]:
        axes = dict(zip(layout, stored.shape, strict=False))
        fits = len(layout) == len(stored.shape) and tuple(map(axes.get, "NHW")) == size
        if (
            (fits if layout else stored.shape[: len(size)] == size)
            and stored.is_real
            and all(stored.shape)
        ):
            return layout
    shape = ", ".join(map(str, size))
    raise stored.misfit(f"one for each image, at its size: numbers of shape ({shape}, channels)")


class _Examples(NamedTuple):
    """`size` is the stored shape without the channels, and `values` is for the summary."""

    read: Column
    shape: tuple[int, ...]
    size: tuple[int, ...]
    decodes: bool
    content: str
    values: str
    has_missing: bool


def _examples(stored: _Named, layout: str, query: Query) -> _Examples:
    name = query.name
    if layout:
        axes = dict(zip(layout, stored.shape, strict=True))
        native: tuple[int, ...] = axes["H"], axes["W"], axes.get("C", 1)
    else:
        with refusing(f"{name}, whose first axis counts the examples"):
            native = query.array_shape(stored.shape[1:])
    shape = query.shape(native)
    check_channels(native[-1], shape[-1], name, floats=query.floats)
    stored.check_finite(name, takes_nan=query.floats)
    content, low, high, has_nan = stored.scan
    content = digest(content, "normalised") if query.normalise else content
    has_nan |= query.is_volume and any(np.greater(shape, native))
    with refusing(name):
        ranges.check_no_fill_value(low, high)
    if query.floats:
        ranges.check_float32_resolves(name, low, high)
        values = ranges.describe_floats(low, high)
    else:
        black, white = ranges.of_array(name, stored.dtype, low, high, query.white)
        values = ranges.describe(low, high, black, white)
        if (black, white) != ranges.usual_range(stored.dtype, low, high):
            content = digest(content, float(white))

    is_changed = shape != native or bool(query.normalise)

    def read(rows: np.ndarray) -> np.ndarray:
        batch = stored.array[rows]
        batch = batch.transpose(0, 2, 3, 1) if layout == "NCHW" else batch.reshape(-1, *native)
        if not query.floats:
            return transforms.crop_bytes(transforms.to_uint8(batch, black, white), shape)
        if query.is_volume and is_changed:
            batch = np.array(
                [volumes.fitted(v, shape[:3], normalise=query.normalise) for v in batch]
            )
        elif is_changed:
            batch = np.array([transforms.crop_floats(image, *shape[:2]) for image in batch])
        return np.ascontiguousarray(batch, np.float32).reshape(-1, *shape)

    found = _Examples(read, shape, native[:-1], is_changed, content, values, has_nan)
    size = stored.shape[0] * math.prod(shape) * (4 if query.floats else 1)
    if found.decodes and size <= IN_MEMORY_BYTES:
        # Resizing a small data set once is cheaper than doing so in every epoch.
        resized = np.concatenate([read(rows) for rows in lazy.row_groups(stored.array)])
        return found._replace(read=resized.__getitem__, decodes=False)
    return found


def _tokens(stored: _Named, query: Query, *, as_steps: bool) -> tuple[Query, _Examples]:
    """Also gives the kind the size of its vocabulary."""
    kind, shape = query.kind, stored.shape[1:]
    assert isinstance(kind, kinds.Tokens)
    if len(shape) != 1 - as_steps or not all(stored.shape):
        raise stored.misfit("tokens as (N, L), or as one long row")
    content, low, high, _ = stored.scan
    kind = kind.sized() if kind.is_text else kind
    for _, block in stored.blocks() if stored.dtype.kind == "f" else [(0, np.array([low, high]))]:
        kind.checked(block, query.name)
    kind = kind.sized(int(high))
    content = digest(content, dataclasses.asdict(kind))
    values = f"from a vocabulary of {kind.vocabulary_size:,}" + ", by line" * kind.by_line

    def read(rows: np.ndarray) -> np.ndarray:
        return stored.array[rows].astype(np.int32)

    found = _Examples(read, shape, shape, False, content, values, False)
    return dataclasses.replace(query, kind=kind), found


def check_channels(stored: int, wanted: int, name: str, *, floats: bool = False) -> None:
    if stored != wanted and (floats or stored > 4 or wanted not in (1, 3)):
        raise UserError(
            f"Cannot turn the {stored} channels of {name} into {wanted}. Leave channels unset."
        )


def _masks(ids: _Named, count: int, images: _Examples) -> Column:
    if ids.shape != (count, *images.size) or ids.dtype.kind not in "bui":
        raise ids.misfit(f"whole numbers of shape {count, *images.size}: an id for each pixel")
    decoding.as_ids(np.array(ids.scan[1:3], np.int64))
    if images.shape[:-1] == images.size:
        return lambda rows: ids.array[rows].astype(np.uint16)
    if len(size := images.shape[:-1]) == 3:
        return column(
            lambda row: volumes.centred(ids.array[np.array([row])][0], size, 0), size, np.uint16
        )
    return lambda rows: transforms.crop_masks(ids.array[rows], *images.shape[:2]).astype(np.uint16)


def _vectors(stored: _Named, count: int) -> np.ndarray:
    if stored.shape[:1] != (count,) or stored.shape[2:] or 0 in stored.shape or not stored.is_real:
        raise stored.misfit(f"numbers of shape ({count}, D): a row for each image")
    stored.check_finite(stored.name)
    return stored.whole.astype(np.float32).reshape(count, -1)


def _custom(stored: _Named, count: int) -> Column:
    if stored.shape[:1] != (count,) or 0 in stored.shape or not stored.is_real:
        raise stored.misfit(f"numbers, with a row for each of the {count} examples")
    stored.check_finite(stored.name)
    return lambda rows: stored.array[rows].astype(stored.dtype.newbyteorder("="), copy=False)


def _captions(arrays: Mapping[str, Array], key: str, count: int, query: Query) -> Captions:
    try:
        stored = arrays[key]
        if stored.dtype.kind not in "US" or stored.shape[:1] != (count,) or stored.shape[2:]:
            raise ValueError(f"it is {stored.dtype} of shape {stored.shape}")
        blocks = (stored[rows].tolist() for rows in lazy.row_groups(stored))
        return captions.collect(captions.of_value(row) for block in blocks for row in block)
    except ValueError as error:
        raise UserError(
            f"Cannot read `{key}` in {query.name}: {error}. Save np.array(captions, dtype=str), of "
            f"shape ({count},), or ({count}, K) with '' where an image has fewer than K captions."
        ) from error


def _labelled(
    found: Mapping[str, _Named], count: int, query: Query, *, is_split: bool
) -> classes.Labelled:
    """Returns the rows of the requested split that can be used, and their classes."""

    def values(role: str, otherwise: Any) -> np.ndarray:
        return found[role].whole if role in found else np.asarray(otherwise)

    groups: dict[str, Any] = {"train": np.arange(count)}
    lost: list[int] = []
    for role, array in found.items():
        if role.startswith("split:") and array.shape == (count,):
            head, cells = role.removeprefix("split:").removesuffix("s"), array.whole.tolist()
            if meanings := splits.of_column(head, cells):
                marks = {row: meanings[cell] for row, cell in enumerate(cells)}
                groups, lost = splits.divided({"train": list(marks)}, marks, query)
    chosen = "train" if is_split else splits.choose(groups, query)
    rows, none = np.asarray(groups[chosen]), np.full(count, -1, np.int8)
    labels = _one_label_each(values("labels", none))
    if len(labels) != count:
        raise UserError(
            f"{query.name} has {count} images but {len(labels)} labels. Give one for each."
        )
    names = [str(text) for text in values("class_names", ()).ravel()]
    if "class_names" in found and not names and not any(labels):
        labels = none  # As `diffuse prepare` writes unlabelled data.
    training = _one_label_each(values("training_labels", ()))
    labelled = classes.number_classes(
        labels[rows],
        query,
        lambda n: f"Example {rows[n]} of {query.name}",
        names=names,
        training_labels=training if chosen == "train" else labels[splits.training(groups)],
    )
    labelled.left_out.extend(splits.lacks_split(f"Example {n} of {query.name}") for n in lost)
    messages.skip_or_refuse(labelled.left_out, skip=query.skip_errors)
    return labelled._replace(rows=rows[labelled.rows])


def _one_label_each(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return labels.argmax(1) if is_one_hot else np.atleast_1d(labels)
