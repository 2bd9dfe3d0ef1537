"""Keeps captions in a file, so that memory holds only 12 bytes for each image.

The file is JSON lines: a list for each example. A tab follows each comma between two captions, and
JSON has no other raw tabs, so the captions can be counted without parsing them.
"""

import array
import contextlib
import hashlib
import itertools
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from etils import epath

from diffuse.data import storage, threads
from diffuse.data.dataset import Captions, Texts
from diffuse.utils import files

_IN_MEMORY_BYTES = 2**20
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",\t", ":")).encode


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
    shares = (itertools.islice(in_order, n) for n in np.bincount(indices, minlength=count))
    return collect(tuple(dict.fromkeys(itertools.chain(*share))) for share in shares)


def remembered(key: object, rows: Iterator[Texts]) -> Captions:
    """Keeps slow findings in the cache, if it can. `rows` is not started if they are there."""
    folder = files.cache_dir("data")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return collect(rows)
    return load(storage.unpacked(("captions", key), lambda file: write(rows, file)))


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
