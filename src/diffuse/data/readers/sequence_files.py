"""Makes a data set of files that each hold a sequence: videos, GIFs, or `.npy` recordings."""

import dataclasses
import functools
import io
from collections.abc import Sequence
from typing import IO

import numpy as np
from etils import epath

from diffuse.data import messages, storage, threads
from diffuse.data.dataset import Dataset, UnreadableError, digest
from diffuse.data.query import Query
from diffuse.data.readers import arrays, lazy, npy, videos
from diffuse.data.readers.image_files import ImageFiles
from diffuse.data.readers.lazy import Array
from diffuse.data.recordings import Recording
from diffuse.errors import UserError, require_extra
from diffuse.utils.progress import Progress, warn


def to_dataset(files: ImageFiles, query: Query) -> Dataset:
    assert files.paths
    if {storage.suffix(path) for path in files.paths} - {"gif", "npy"}:
        require_extra("video", ["av"], f"read the videos of {query.name}")
    found = storage.cached(
        ("sequences", files.stamp, query.kind.axes), lambda: _inspect(files, query)
    )
    bad = {row: each for row, each in enumerate(found) if isinstance(each, str)} | dict(files.gaps)
    messages.skip_or_refuse(
        [*files.labelled.left_out, *bad.values()], skip=query.skip_errors, noun="file"
    )
    if not len(rows := np.delete(np.arange(len(files)), list(bad))):
        raise UserError(f"{query.name} has no readable files.")

    entries: dict[str, Array] = {}
    for field in files.files:
        parts = _arrays(files, field, {row: found[row][field] for row in rows.tolist()}, query)
        entries[f"{field}s"] = lazy.joined(parts)
        if field == "image":
            lengths = [part.shape[0] for part in parts]
    is_slow = any(storage.suffix(path) != "npy" for path in files.paths) or not files.place(
        "image", 0
    )
    entries = {key: lazy.kept(array) if is_slow else array for key, array in entries.items()}
    entries["names"] = np.array(files.paths)[rows]
    if class_names := files.labelled.class_names:
        entries |= {"labels": files.labelled.numbers[rows], "class_names": np.array(class_names)}
    for field, values in files.numbers.items():
        entries["vectors" if field == "vector" else field] = values[rows]
    if files.captions:
        entries["texts"] = np.concatenate([*npy.text_blocks(files.captions.subset(rows)).rows])
    had_labels = query.report.found_label_column
    inner = dataclasses.replace(query, split="train", label_column=None, caption_column=None)
    inner = inner.fitted(fps=_fps([found[row]["image"] for row in rows.tolist()], query))
    dataset = arrays.to_dataset(
        entries,
        epath.Path(query.name),
        inner,
        recording=Recording.of(lengths, length=lengths[0]),
        stamp=digest(files.stamp, query.image_size, query.channels, rows),
        decodes=is_slow,
    )
    query.report.found_label_column = had_labels
    skipped = len(files.labelled.left_out) + len(bad)
    return dataclasses.replace(dataset, stored=dataclasses.replace(dataset.stored, skipped=skipped))


def _open(files: ImageFiles, field: str, row: int) -> IO[bytes]:
    place = files.place(field, row)
    return storage.open_binary(place) if place else io.BytesIO(files.files[field](row))


def _inspect(files: ImageFiles, query: Query) -> list:
    """Returns what each sequence's files hold, as JSON, or why it cannot be read."""

    def inspect(row: int) -> dict | str:
        found: dict[str, dict] = {}
        try:
            for field in files.files:
                found[field] = _contents(functools.partial(_open, files, field, row), query)
                if (steps := found[field]["steps"]) != found["image"]["steps"]:
                    raise ValueError(f"it has {steps} steps, and that {found['image']['steps']}")
        except Exception as error:  # Damaged files raise errors of almost every type.
            return messages.unreadable(files.name_of(field, row), error)
        return found

    found: list[dict | str] = []
    with Progress("Checking files", len(files)) as progress:
        for each in threads.ordered_map(inspect, range(len(files))):
            found.append(each)
            progress.update(len(found))
    return found


def _contents(opener: videos.Opener, query: Query) -> dict:
    with opener() as file:
        head = file.read(6)
        if head == np.lib.format.MAGIC_PREFIX:
            file.seek(0)
            shape, _, dtype = npy.read_header(file)
            if file.tell() + np.prod(shape) * dtype.itemsize > file.seek(0, io.SEEK_END):
                raise ValueError("it is cut short")
            query.array_shape(shape)
            return {"steps": shape[0], "shape": list(shape[1:]), "dtype": dtype.str}
    video = videos.inspect(opener, is_gif=head.startswith(b"GIF"))
    return {"steps": len(video.places), "video": video, "is_gif": head.startswith(b"GIF")}


def _arrays(files: ImageFiles, field: str, found: dict[int, dict], query: Query) -> list[Array]:
    films = {row: videos.Contents(*each["video"]) for row, each in found.items() if "video" in each}
    channels = max((film.channels for film in films.values()), default=0)
    channels = query.channels if query.channels in (1, 3) and field == "image" else channels
    parts = []
    for row, each in found.items():
        opener = functools.partial(_open, files, field, row)
        if film := films.get(row):
            shape = (*(query.image_size or film.size), channels)
            part = videos.frames(opener, film, shape, is_gif=each["is_gif"])
        elif place := files.place(field, row):
            part = npy.StoredArray(epath.Path(place), is_one_of_many=True)
        else:
            part = _archived(opener, (each["steps"], *each["shape"]), each["dtype"])
        parts.append(_named(part, files.name_of(field, row)))
        if part.shape[1:] != parts[0].shape[1:]:
            sizes = ["×".join(map(str, array.shape[1:])) or "1" for array in (parts[0], part)]
            fix = "Choose one size with --image_size, or aux.image_size in a config"
            fix = fix if film else "Give all one shape"
            raise UserError(
                f"The steps of {files.name_of(field, min(found))} are {sizes[0]}, and those of "
                f"{files.name_of(field, row)} are {sizes[1]}. {fix}."
            )
    return parts


def _archived(opener: videos.Opener, shape: Sequence[int], dtype: str) -> Array:
    return lazy.Lazy(shape, dtype, lambda first, stop: np.load(opener())[first:stop])


def _named(part: Array, name: str) -> Array:
    def read(first: int, stop: int) -> np.ndarray:
        try:
            return part[np.arange(first, stop)]
        except (OSError, ValueError, EOFError) as error:
            raise UnreadableError(messages.unreadable(name, error)) from error

    return lazy.Lazy(part.shape, part.dtype, read)


def _fps(found: Sequence[dict], query: Query) -> float | None:
    stated = (videos.Contents(*each["video"]).fps for each in found if "video" in each)
    if not (rates := sorted(filter(None, stated))):
        return None
    if rates[-1] > 1.1 * rates[0]:
        warn(
            f"The videos of {query.name} have from {rates[0]:.3g} to {rates[-1]:.3g} frames a "
            "second, and are not resampled. For one speed, convert them to one rate first."
        )
    return round(rates[len(rates) // 2], 3)
