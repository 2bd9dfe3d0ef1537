"""Makes channels of the variables of NetCDF, Zarr and HDF5 files, and joins the files in time."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from diffuse.data import classes, messages, recordings, splits, storage, threads
from diffuse.data.dataset import Dataset, digest
from diffuse.data.query import KIND_FIELDS, Query
from diffuse.data.readers import array_keys, arrays, lazy, npy, variable_files
from diffuse.data.readers.lazy import Array
from diffuse.data.readers.variable_files import File, Variable
from diffuse.data.recordings import Recording
from diffuse.errors import UserError, suggest
from diffuse.utils.progress import say

_CHANNELS = re.compile(r"(channel|band|component|variable|feature)s?|c", re.IGNORECASE)
_ALONG_THE_GRID = re.compile(r"r?(lon|lat).*|n?[xyzij]|w|width|west_east", re.IGNORECASE)
_BESIDE = ("labels", "label", "masks", "sources", "vectors", "texts", "split", "class_names")
# The libraries take longer to find a piece this small than to read it.
_SMALLEST_READ = 2**12
_MOST_WASTE = 8


def open_files(folder: epath.Path, names: Sequence[str], query: Query) -> Dataset:
    if len(groups := splits.group_shards(names)) > 1:
        names, query = splits.members(groups, query), dataclasses.replace(query, split="train")
    files = [
        variable_files.open_file(
            folder / name, query.name if len(names) == 1 else f"{name} in {query.name}"
        )
        for name in classes.natural_order(names)
    ]
    return to_dataset(files, folder / names[0], query)


def to_dataset(files: list[File], path: epath.Path, query: Query) -> Dataset:
    query.report.used.add("variables")
    stamp = digest([file.stamp for file in files], query.kind.axes) * all(f.stamp for f in files)
    if all(file.times is not None and len(file.times) for file in files):
        with arrays.refusing(f"the times of {query.name}", TypeError):
            files = sorted(files, key=lambda file: file.times[0])  # type: ignore[index]
    first = files[0]
    has_time = first.time or first.times is not None
    if array_keys.names_images(first.variables) and not (query.variables or has_time):
        whole = {key: _joined(files, key, query) for key in first.variables}
        return arrays.to_dataset(whole, path, query, stamp=stamp)  # It is laid out as a `.npz`.
    chosen = _chosen(first, query)
    plans = {key: _plan(_variable(first, key), key, first, query, len(chosen)) for key in chosen}
    plan = plans[chosen[0]]
    _check_alike(files, plans)
    parts = [_joined(files, key, query, plans[key]) for key in chosen]
    entries = {"images": _stacked(parts) if parts[1:] else parts[0]}
    if plan.has_channels and query.is_image:
        entries["layout"] = np.array("NHWC")
    recording = _recording(files, chosen, plan, query)
    is_one_row_each = not (query.has_time and plan.time_at == 0)
    beside = {*_BESIDE, *KIND_FIELDS, query.label_name or "", *query.custom_fields} - set(chosen)
    for key in beside & first.variables.keys() if is_one_row_each else ():
        entries[key] = _joined(files, key, query)
    if query.vector_columns and is_one_row_each:
        columns = [_joined(files, key, query) for key in query.vector_columns]
        entries["vectors"] = np.column_stack([c[np.arange(c.shape[0])] for c in columns])
    if query.has_time and plan.time_at == 1:
        entries |= {k: lazy.steps_of(entries[k]) for k in entries.keys() & {"masks", "sources"}}
    unread = first.variables.keys() - {*chosen, *entries, *query.vector_columns}
    messages.warn_unread("variable", [] if query.variables else sorted(unread), query.name)
    names = [name for key in chosen for name in plans[key].names]
    query = query.fitted(channel_names=names or None)
    stamp = stamp and digest(stamp, chosen)
    return arrays.to_dataset(entries, path, query, recording=recording, stamp=stamp)


def _variable(file: File, key: str) -> Variable:
    if key not in file.variables:
        raise UserError(
            f"{file.name} has no variable {key!r}. {suggest(key, file.variables)} Set "
            f"{messages.option('variables', '…')}."
        )
    return file.variables[key]


def _chosen(file: File, query: Query) -> list[str]:
    """By default a model's own, or else those with the most axes."""
    if query.variables:
        return list(query.variables)
    if names := query.kind.channel_names:
        return list(dict.fromkeys(n if n in file.variables else n.partition("[")[0] for n in names))
    others = {*_BESIDE, query.label_name, *query.custom_fields, *query.vector_columns}
    numeric = {
        k: v for k, v in file.variables.items() if v.dtype.kind in "buif" and k not in others
    }
    if not (rank := max((len(v.shape) for v in numeric.values()), default=0)):
        raise UserError(f"{file.name} has no array of numbers at its top level. Check the file.")
    found = {key: v for key, v in numeric.items() if len(v.shape) == rank}
    if (
        len({(v.dims, v.shape) for v in found.values()}) > 1
        or len({k.rpartition("/")[0] for k in found}) > 1
        or (len(found) > 1 and any(map(splits.named_in, found)))
    ):
        shown = [f"{key} {v.dims or v.shape}" for key, v in found.items()]
        raise UserError(
            f"It is unclear which variables of {file.name} to read: {messages.preview(shown)}. "
            f"Name them, as in {messages.option('variables', next(iter(found)))}."
        )
    return classes.natural_order(found)  # Zarr lists them in no fixed order.


class _Plan(NamedTuple):
    """How a variable's axes become an example's.

    Attributes:
        order: The stored axes as they are read. Any other has one entry.
        adds_channel: Whether a last axis is added.
        has_channels: Whether the result is known to end in the channels.
        time_at: The place of the time axis in `order`, if it has one.
        names: Of its channels.
    """

    order: list[int]
    adds_channel: bool
    has_channels: bool
    time_at: int | None
    names: list[str]


def _plan(variable: Variable, key: str, file: File, query: Query, count: int) -> _Plan:
    dims, shape, rank = variable.dims, variable.shape, len(query.kind.axes) + 1
    order, time_at = list(range(len(shape))), None
    if file.time in dims:
        time = dims.index(file.time)
        time_at = int(time == 1 and query.has_time and not _ALONG_THE_GRID.fullmatch(dims[0]))
        order.insert(time_at, order.pop(time))
    elif not dims and file.times is not None and shape[:1] == file.times.shape:
        time_at = 0
    rank -= query.has_time and time_at == 0
    if not dims and time_at is None and (count == 1 or len(shape) == rank - 2):
        is_one = count > 1 or len(shape) < rank - query.has_time  # Else `arrays` tells its axes.
        return _Plan(order, count > 1, count > 1, None, [key] * is_one)
    leading = 1 + (time_at or 0)
    for axis in [axis for axis in order[leading:] if shape[axis] == 1]:
        if len(order) >= rank:
            order.remove(axis)
    if len(order) not in (rank - 1, rank) or variable.dtype.kind not in "buif" or not all(shape):
        raise UserError(
            f"`{key}` in {file.name} is {variable.dtype} of {dims or shape}. It must be numbers "
            f"with an axis that counts the examples, and then {query.axes}, where the channels "
            "may be left out. Choose other variables, or the config for its kind."
        )
    if len(order) < rank:
        return _Plan(order, True, True, time_at, [key])
    named = [axis for axis in order[leading:] if dims and _CHANNELS.fullmatch(dims[axis])]
    is_grid_last = bool(dims and _ALONG_THE_GRID.fullmatch(dims[order[-1]]))
    channels = named[0] if named else order[leading if is_grid_last else -1]
    order.append(order.pop(order.index(channels)))
    stored = file.coordinates.get(dims[channels]) if dims else None
    labels = stored[1].tolist() if stored else range(shape[channels])
    return _Plan(order, False, bool(dims) or count > 1, time_at, [f"{key}[{n}]" for n in labels])


def _check_alike(files: Sequence[File], plans: dict[str, _Plan]) -> None:
    def axes(file: File, key: str, *, with_channels: bool) -> list[object]:
        variable, plan = _variable(file, key), plans[key]
        order = plan.order if with_channels or plan.adds_channel else plan.order[:-1]
        sides = (
            zip(variable.dims, variable.shape, strict=False) if variable.dims else variable.shape
        )
        listed: list[object] = list(sides)
        return [listed[axis] for axis in order if axis < len(listed)]

    first, keys = files[0], list(plans)
    for file, key in itertools.product(files, keys):
        if axes(file, key, with_channels=False) != axes(file, keys[0], with_channels=False):
            raise UserError(
                f"`{key}` and `{keys[0]}` in {file.name} differ in their axes, so they cannot be "
                "channels of one example. Choose variables on one grid."
            )
        own, usual = _variable(file, key), first.variables[key]
        grid = [
            dim
            for dim in (usual.dims[axis] for axis in plans[key].order[1:] if usual.dims)
            if dim in first.coordinates
        ]
        if (
            own.dims != usual.dims
            or axes(file, key, with_channels=True)[1:] != axes(first, key, with_channels=True)[1:]
            or own.attributes.get("units") != usual.attributes.get("units")
            or (file.times is None) != (first.times is None)
            or not all(
                np.array_equal(file.coordinates.get(d, (0, 0))[1], first.coordinates[d][1])
                for d in grid
            )
        ):
            raise UserError(
                f"`{key}` has another grid or other units in {file.name} than in {first.name}. "
                "Give files of one grid, in the same units."
            )


def _joined(files: Sequence[File], key: str, query: Query, plan: _Plan | None = None) -> Array:
    variables = [_variable(file, key) for file in files]
    if not variables[0].shape or key in ("class_names", *KIND_FIELDS):
        return variables[0].read(())
    if plan is None and len({variable.shape[1:] for variable in variables}) > 1:
        raise UserError(f"`{key}` differs in shape between the files of {query.name}. Give one.")
    plan = plan or _Plan(list(range(len(variables[0].shape))), False, False, None, [])
    size = sum(math.prod(v.shape) * v.dtype.itemsize for v in variables)
    parts = [
        _rows(variable, plan, (file.stamp, key), query, is_small=size <= arrays.IN_MEMORY_BYTES)
        for file, variable in zip(files, variables, strict=True)
    ]
    return lazy.joined([lazy.steps_of(part) for part in parts] if plan.time_at else parts)


def _rows(
    variable: Variable, plan: _Plan, key: tuple[str, str], query: Query, *, is_small: bool
) -> Array:
    """Reads in place, unless most of each chunk that it unpacked would be thrown away."""
    order = plan.order
    shape = (*(variable.shape[axis] for axis in order), *[1] * plan.adds_channel)
    others = [axis for axis in range(len(variable.shape)) if axis not in order]

    def read(*spans: range) -> np.ndarray:
        index = [slice(None)] * len(variable.shape)
        for axis, span in zip(order, spans, strict=False):
            index[axis] = slice(span.start, span.stop)
        values = variable.read(tuple(index)).transpose(*order, *others)
        return values.reshape(*map(len, spans), *shape[len(spans) :])

    if is_small:
        return np.ascontiguousarray(read())
    chunks = [variable.chunks[axis] if variable.chunks else 1 for axis in order]
    row_bytes = math.prod(shape[1:]) * variable.dtype.itemsize
    has_sequences = plan.time_at == 1 or (
        plan.time_at is None and len(shape) > len(query.kind.axes)
    )
    needed = row_bytes * (query.length or 1) // (shape[1] if has_sequences and query.length else 1)
    if not key[0] or (needed >= _SMALLEST_READ and chunks[0] * row_bytes <= _MOST_WASTE * needed):
        return lazy.Lazy(shape, variable.dtype, lambda first, stop: read(range(first, stop)))

    def unpack(file: IO[bytes]) -> None:
        say(f"note: Unpacking `{key[1]}` into the cache folder, to be read in any order.")
        npy.write_header(file, shape, variable.dtype)
        start, across = file.tell(), shape[1] if len(order) > 1 else 1
        height = chunks[0] * max(2**22 // (chunks[0] * row_bytes), 1)
        width = chunks[1] if len(order) > 1 else 1
        width *= max(2**24 * across // (height * row_bytes * width), 1)
        for rows, part in itertools.product(
            threads.chunks(0, shape[0], height), threads.chunks(0, across, width)
        ):
            block = read(rows) if len(part) == across else read(rows, part)
            for row, values in zip(rows, [block] if len(part) == across else block, strict=False):
                file.seek(start + row * row_bytes + part.start * row_bytes // across)
                file.write(values.tobytes())

    return npy.StoredArray(storage.cached_file((key, order, shape), unpack), is_one_of_many=True)


def _stacked(parts: Sequence[Array]) -> Array:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis=-1)  # type: ignore[arg-type]

    def read(first: int, stop: int) -> np.ndarray:
        return np.concatenate([part[np.arange(first, stop)] for part in parts], axis=-1)

    shape = *parts[0].shape[:-1], sum(part.shape[-1] for part in parts)
    return lazy.Lazy(shape, np.result_type(*(part.dtype for part in parts)), read)


def _recording(
    files: Sequence[File], chosen: Sequence[str], plan: _Plan, query: Query
) -> Recording | None:
    first, variable = files[0], files[0].variables[chosen[0]]
    rank = len(plan.order) + plan.adds_channel
    is_each_a_sequence = query.length and files[1:] and rank <= len(query.kind.axes)
    if plan.time_at is None and not is_each_a_sequence:
        return None
    shapes = [[file.variables[chosen[0]].shape[axis] for axis in plan.order] for file in files]
    lengths = [
        n for shape in shapes for n in ([shape[1]] * shape[0] if plan.time_at else shape[:1])
    ]
    edges, gaps, times = np.cumsum([0, *lengths]), np.arange(0), None
    if plan.time_at is not None and first.times is not None:
        repeats = [shape[0] if plan.time_at else 1 for shape in shapes]
        times = np.concatenate([np.tile(f.times, n) for f, n in zip(files, repeats, strict=True)])  # type: ignore[arg-type]
        # Files that begin at one time, as an ensemble's members do, are sequences of their own.
        is_new = np.r_[True, times[edges[1:-1]] == times[edges[:-2]], True] | bool(plan.time_at)
        edges = edges[is_new]
        with arrays.refusing(query.name):
            gaps = recordings.gaps_in(times, edges) if query.has_time else _frame_gaps(times, edges)
    grid = plan.order[plan.time_at or 0 : None if plan.adds_channel else -1]
    dims = tuple(variable.dims[axis] for axis in grid if variable.dims)
    return Recording(
        edges,
        gaps,
        lengths[0] if plan.time_at else 1,
        times,
        dims,
        {key: stored for key, stored in first.coordinates.items() if set(stored[0]) <= set(dims)},
        {key: first.variables[key].attributes for key in chosen},
        first.attributes,
    )


def _frame_gaps(times: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Frames are whole in any order, so none is refused."""
    try:
        return recordings.gaps_in(times, edges)
    except ValueError:
        return np.arange(1, len(times))
