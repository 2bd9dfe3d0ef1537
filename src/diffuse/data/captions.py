"""Captions: what counts as one, a template for missing ones, and the file that holds them.

In that file, memory holds only 12 bytes for each image. It is JSON lines, with a list for each
example. A tab follows each comma between two captions, and JSON has no other raw tabs, so the
captions can be counted without parsing them.
"""

import array
import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from etils import epath

from diffuse.data import messages, storage, threads
from diffuse.data.dataset import Captions, Dataset, Texts, digest
from diffuse.data.query import Query
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import warn

KEYS = ("caption", "text", "captions", "texts", "txt")
"""The usual names of a column or array of captions. Where there are several, the first is read."""
# Half of an emoji is what is left where scraped text was cut at a fixed length.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_IN_MEMORY_BYTES = 2**20
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",\t", ":")).encode


def keys(query: Query) -> tuple[str, ...]:
    """Returns the names that captions are looked for under."""
    if "text" not in query.extra_fields:
        return ()
    return (query.caption_column,) if query.caption_column else KEYS


def find_key(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Returns the first that is wanted: as written, or else in another letter case."""
    exact = {name: name for name in present}
    folded = {name.strip().casefold(): name for name in exact}
    found = (exact.get(name) or folded.get(name.casefold()) for name in wanted)
    return next(filter(None, found), None)


def clean(text: str) -> str:
    return _INVISIBLE.sub("", text).replace("\xa0", " ").strip()


def of_value(value: object) -> Texts:
    """Returns the different captions in a text or a list of them. Blank ones are left out."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    items = value if isinstance(value, list | tuple) else [value]
    if items is value and any(isinstance(item, int) for item in items):
        raise ValueError("it holds a list of numbers, such as token ids, in place of text")
    return tuple(dict.fromkeys(filter(None, map(_text, items))))


def _text(value: object) -> str:
    if not isinstance(value, str):
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if not isinstance(value, bytes | int | float):
            raise ValueError(f"it holds a {type(value).__name__} in place of text")
        value = files.decode_text(value, "it") if isinstance(value, bytes) else str(value)
    text = clean(value).replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", _LONE_SURROGATE.sub("", text))


def check_template(template: object) -> None:
    if not isinstance(template, str) or not template.strip() or re.search("{[^{}]+}", template):
        raise UserError(
            f"The caption template is {template!r}. Give text with {{}} where the class name "
            "goes, as in 'a photo of {}'."
        )


def completed(dataset: Dataset, template: str | None) -> Dataset:
    """Fills in missing captions from the template, and warns of those that are left."""
    stored = dataset.captions
    if stored is not None and not stored.counts.any():
        warn(f"The captions of {dataset.info.name} are all empty.")
        stored = None
    if template is not None:
        stored = _with_template(dataset, stored, template)
    if stored is not None and len(missing := np.flatnonzero(stored.counts == 0)):
        names = messages.preview([stored.name(row) for row in missing[:4].tolist()], 3)
        warn(
            f"{len(missing):,} of the {len(dataset):,} images of {dataset.info.name} "
            f"{'has' if len(missing) == 1 else 'have'} no caption ({names}). The empty caption "
            "stands in, unless caption_template is set."
        )
    return dataset.with_captions(stored)


def _with_template(dataset: Dataset, stored: Captions | None, template: str) -> Captions:
    info = dataset.info
    if stored is None:
        stored = Captions(lambda rows: [()] * len(rows), np.zeros(len(dataset), np.int32), "")
    if stored.counts.all():
        warn(f"Each image of {info.name} has a caption, so caption_template is not used.")
        return stored
    if "{}" in template and not info.class_names:
        raise UserError(
            f"{info.name} has no classes to put in the caption template {template!r}. Sort its "
            "images into class folders, or leave out the {} to give all the same caption."
        )
    if "{}" not in template and len(info.class_names) > 1:
        warn("The caption template has no {}, so all classes get the same caption.")
    made = [of_value(template.replace("{}", name)) for name in info.class_names or [""]]

    def read(rows: np.ndarray) -> list[Texts]:
        found = stored.read(rows)
        gaps = np.flatnonzero(stored.counts[rows] == 0)
        labels = dataset.read(rows[gaps], fields=["label"])["label"]
        for index, label in zip(gaps.tolist(), labels.tolist(), strict=True):
            found[index] = made[label]
        return found

    filled = f"the template for {np.count_nonzero(stored.counts == 0):,}"
    return dataclasses.replace(
        stored,
        read=read,
        counts=np.maximum(stored.counts, 1),
        fingerprint=digest(stored.fingerprint, made),
        origin=f"{stored.origin or 'the data'}, and {filled}"
        if stored.counts.any()
        else "the template",
    )


def summary(captions: Captions) -> str:
    missing = int(np.count_nonzero(captions.counts == 0))
    encoders = sorted({store.encoder for store in captions.token_stores})
    return (
        messages.counted(int(captions.counts.sum()), "caption")
        + (f" from {captions.origin}" if captions.origin else "")
        + (f" ({messages.counted(missing, 'image')} without)" if missing else "")
        + (f", encoded by {messages.preview(encoders)}" if encoders else "")
    )


def write(rows: Iterable[Texts], file: IO[bytes]) -> None:
    for texts in rows:
        file.write(f"{_to_json(texts)}\n".encode())


def load(path: epath.PathLike) -> Captions:
    return _index(storage.open_binary(storage.local_copy(path)))


def collect(rows: Iterable[Texts]) -> Captions:
    """Stores each example's captions in a temporary file."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
        write(rows, file)
        on_failure.pop_all()
    return _index(file)


def gather(entries: Iterable[tuple[int, Texts]], count: int) -> Captions:
    """Takes an example's index and some of its captions, in any order and any number of times."""
    indices = array.array("q")

    def noting_indices() -> Iterator[Texts]:
        for index, texts in entries:
            indices.append(index)
            yield texts

    listed = collect(noting_indices())
    if np.array_equal(indices, np.arange(count)):
        return listed
    in_order = each(listed.subset(np.argsort(indices, kind="stable")))
    groups = (itertools.islice(in_order, n) for n in np.bincount(indices, minlength=count))
    return collect(tuple(dict.fromkeys(itertools.chain(*group))) for group in groups)


def cached(key: object, rows: Iterator[Texts]) -> Captions:
    """As `collect`, in the cache if that can be written. `rows` is not started on a hit."""
    folder = files.cache_dir("data")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return collect(rows)
    return load(storage.cached_file(("captions", key), lambda file: write(rows, file)))


def each(captions: Captions) -> Iterator[Texts]:
    for span in threads.chunks(0, len(captions.counts), 1024):
        yield from captions.read(np.arange(span.start, span.stop))


def _index(file: IO[bytes]) -> Captions:
    """The file stays open for as long as its captions are in use."""
    offsets, counts, hashed = array.array("q", [0]), array.array("i"), hashlib.sha256()
    file.seek(0)
    for line in file:
        hashed.update(line)
        offsets.append(offsets[-1] + len(line))
        counts.append(0 if line == b"[]\n" else line.count(b"\t") + 1)
    lock = threading.Lock()

    def read_line(row: int) -> bytes:
        file.seek(offsets[row])
        return file.read(offsets[row + 1] - offsets[row])

    def read(rows: np.ndarray) -> list[Texts]:
        with lock:
            lines = b",".join(map(read_line, rows.tolist()))
        return list(map(tuple, json.loads(b"[%b]" % lines)))

    weakref.finalize(read, file.close)
    return Captions(read, np.asarray(counts), hashed.hexdigest())
